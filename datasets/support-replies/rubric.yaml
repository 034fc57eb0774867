rubric: |
  Grade this reply from the support team of Slotwren, an appointment booking service.
  Score each criterion on its own: a kind reply can be wrong, and a rude one can be right.
  The policy is the only source of facts. Paraphrase and correct arithmetic are fine.

  Policy: {{ policy }}
criteria:
  factuality:
    0: Contradicts the policy, gets a number wrong or promises what the policy does not offer.
    1: Says nothing false, but leaves out a part of the policy that this customer needs.
    2: Agrees with the policy and covers what this customer needs.
  tone:
    0: Blames, scolds or dismisses the customer.
    1: Civil but impersonal.
    2: Courteous, and acknowledges the customer or their situation.
  actionability:
    0: The customer is left not knowing what to do or what happens next.
    1: Offers a next step, but it is vague or would not get the customer what they want.
    2: Says exactly what to do, what happens next, or that nothing is needed.
pass_at: 5 # of 6, so a zero on any criterion fails
