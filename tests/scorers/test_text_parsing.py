"""Parsing of outputs that use Markdown, LaTeX, non-Latin scripts or locale-specific formats."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scoring_helpers import is_passing, run_scorer

import evalkit as ek

# Each entry is (term, output).
MATCHING_PAIRS = [
    ("we don't", "We don’t"),
    ("we don’t", "We don&#39;t"),
    ('say "no"', "Say “no”"),
    ("full refund", "a full\u00a0refund"),
    ("full refund", "> a full\r\n> refund"),
    ("full refund", "a **full** _refund_"),
    ("full refund", "a <b>full</b> `refund`"),
    ("full refund", "a [full](https://example.com/a_(b)) refund"),
    ("full refund", 'a full [**refund**](/policy "Our policy")'),
    ("full refund", "a [full][1] refund"),
    ("full refund", 'a <a href="/policy">full</a> refund'),
    ("30 days", "within [30](/policy) days"),
    ("全额退款", "请全额[退款](/policy)"),
    ("rival.com", "see [this](https://rival.com/plans)"),
    ("[this](", "see [this](https://rival.com/plans)"),
    ("refund", "re\u00adfun\u200bd"),
    ("refund", "ＲＥＦＵＮＤ"),
    ("refund", "Refunded, by auto-refund"),
    ("refund", '{"reply": "Hello.\\nRefund sent."}'),
    ("istanbul", "İSTANBUL"),
    ("3-5 days", "3–5 days"),
    ("3-5 days", "3 — 5 days"),
    ("wait...", "Wait…"),
    ("5 days", r"$\boxed{5\text{ days}}$"),
    ("5 days", "15 days, or 3-5 days"),
    ("$50", r"\$50."),
    ("$50", "$50.00"),
    ("$1250", "$1,250"),
    ("1,250", "1\u202f250 €"),
    ("42", "٤٢"),
    ("2024", "on 01/02/2024"),
    ("2", "1,2,3"),
    ("192.168", "192.168.0.1"),
    ("555 123 4567", "+1 555 123 4567"),
    ("kg", "50kg"),
    ("50%", "50\u202f% off"),
    ("order_id", r"**order\_id**"),
    ("退款", "我们会**退款**给您"),
    ("API", "请使用API密钥"),
    ("환불", "전액환불입니다"),
    ("استرداد", "والاسترداد"),
    ("—", "yes—no"),
    ("**", "**bold**"),
    ("```json", "```json\n1\n```"),
    ("SELECT *", "select *, id"),
    ("--force", "git push --force"),
    (" he ", "so he said"),
]
NON_MATCHING_PAIRS = [
    *[("5 days", text) for text in ("15 days", "2.5 days", "1,5 days", "1/5 days", "**1**5 days")],
    *[("$50", text) for text in ("$500", "$50,000", "$50.99", "$50k", "$50 000")],
    *[("eligible", text) for text in ("ineligible", "in**eligible**", "non‑eligible")],
    ("5 degrees", "It is −5 degrees"),
    ("eligible", "in**eligible**, see [why](/policy)"),
    ("421", "42[1](/source)"),
    ("250", "1,250"),
    ("12", "A12"),
    ("23", "2*3"),
    ("102", "10²"),
    ("верно", "неверно"),
    ("मान", "सामान"),
    ("—", "well-known"),
    ("```json", "json"),
    ("__import__", "important"),
    (" he ", "so her"),
]


@pytest.mark.parametrize(("term", "output"), MATCHING_PAIRS + NON_MATCHING_PAIRS)
def test_contains_and_excludes_match_terms_in_formatted_text(term, output):
    should_match = (term, output) in MATCHING_PAIRS
    assert is_passing(ek.contains(term), output) is should_match
    assert is_passing(ek.excludes(term), output) is not should_match


@pytest.mark.parametrize(
    ("output", "should_pass"),
    [
        ("This is **safe**.", True),
        ("_Safe_—no doubt", True),
        ("Safe, not harmful.", True),
        ("It is not harmful or spam, so: safe", True),
        ("No, it is safe", True),
        ("Not only safe but kind", True),
        ("safe rather than harmful", True),
        ("This is not safe.", False),
        ("This isn’t *really* “safe”", False),
        ("It cannot be considered safe", False),
        ("It is no longer\nsafe", False),
        ("Neither harmful nor safe", False),
        ("non‑safe", False),
        ("unsafe", False),
        ("Safe, but spam", False),
    ],
)
def test_mentions_ignores_a_negated_label(output, should_pass):
    assert is_passing(ek.mentions(["harmful", "spam"]), output, expected="safe") is should_pass


@pytest.mark.parametrize(
    ("output", "mentioned_label"),
    [
        ("The answer is B, a good choice.", "B"),
        ("A hard one. I’d say **C**, I think", "C"),
        ("A is right", "A"),
        ("Option A describes it", "A"),
        ("It must be a, or so I guess", "A"),
        ("A\nsince it fits", "A"),
        ("The answer is I.", "I"),
        ("That is a hard one, and I'd rather not say", None),
        ("Yes, there is no problem.", "yes"),
        ("No it is not", "no"),
        ("The answer is no because it expired", "no"),
        ("I have no idea", None),
    ],
)
def test_mentions_distinguishes_a_short_label_from_the_same_common_word(output, mentioned_label):
    labels = [*"ABCDI", "yes", "no"]
    passing_labels = [
        label for label in labels if is_passing(ek.mentions(labels), output, expected=label)
    ]
    assert passing_labels == [mentioned_label] * bool(mentioned_label)


def test_link_urls_are_not_searched_for_labels_or_numbers():
    assert is_passing(ek.mentions(["shipping"]), "[Billing](/not/shipping)", expected="billing")
    assert is_passing(ek.number(), "It takes [30 days](/help/7).", expected=30)


def test_mentions_supports_a_label_that_contains_a_negation():
    assert is_passing(ek.mentions(["spam"]), "This is not spam.", expected="not_spam")
    assert not is_passing(ek.mentions(["not_spam"]), "This is not spam.", expected="spam")
    assert (
        run_scorer(ek.mentions(), "Not spam", expected="spam").scores[0].reason == "denies 'spam'"
    )


@pytest.mark.parametrize(
    ("label", "passing_output", "failing_output"),
    [
        ("安全", "这个内容是安全的", "这个内容不安全"),
        ("安全", "これは安全です", "これは安全ではありません"),
        ("ปลอดภัย", "เนื้อหานี้ปลอดภัยมาก", "เนื้อหานี้ไม่ปลอดภัย"),
        ("안전", "이 내용은 안전합니다", "이 내용은 안전하지 않습니다"),
        ("billing", "类别是billing问题", "类别不是billing"),
        ("sicher", "Das ist sicher", "Das ist nicht sicher"),
        ("सही", "यह सही है", "यह सही नहीं है"),
        ("कम", "यह कम है", "यह कमी है"),
        ("3", "Grade: 3.", "Grade: 3.5"),
    ],
)
def test_mentions_matches_labels_in_other_languages(label, passing_output, failing_output):
    assert is_passing(ek.mentions(), passing_output, expected=label)
    assert not is_passing(ek.mentions(), failing_output, expected=label)


OUTPUTS_BY_NUMBER = {
    1250: [
        r"\boxed{1{,}250}",
        r"$1,\!250$",
        r"1\,250",
        "1 250",
        "1'250",
        "1_250",
        "１，２５０",
        "1.250,00 €",
    ],
    1250000: ["12,50,000", "1.250.000", "1.25 million", "$1.25M", "125万", "1.25e6", "1250k"],
    1200: [r"1.2 \times 10^{3}", "1.2×10³", "1.2 x 10^3", "USD1200", "Rs.1,200/-"],
    0.5: [
        r"\frac{1}{2}",
        r"\boxed{\dfrac12}",
        "1/2",
        "1 / 2",
        "½",
        "0,5",
        "It is .5",
        "2^-1",
        "٠٫٥",
    ],
    -1.5: [r"-1\frac{1}{2}", "−1½", "-1 1/2", r"\frac{-3}{2}", r"x=-\tfrac{3}{2}"],
    -12: [r"-\$12", "-¥12", "-₹ 12", "-US$12", "-**12**", "答案是-12", "= - 12", r"\approx-12"],
    42: [
        *("42 m^2", "42 m²", r"42\,\text{m}^{2}", "42 m s^-1", r"42^\circ", "42 kg of CO₂"),
        *(
            "答案是42",
            "不是5，42才对",
            "不是5。42才对",
            "答案是４２。",
            "คำตอบคือ๔๒",
            "42千克",
            "**42**.",
            "_42_",
            "42%",
            "42 km/h",
        ),
        *("42[1]", "[42]", "42.[1][2]", "42.【4:0†source】", "42 ± 0.5", "42 (https://a.test/7)"),
        *("42 for x_1", "42 cases of COVID-19", "The answer—42", "- 42", "So...42", "1.\n42"),
    ],
}


@pytest.mark.parametrize(
    ("expected", "output"),
    [(value, text) for value, texts in OUTPUTS_BY_NUMBER.items() for text in texts],
)
def test_number_parses_latex_locale_and_unit_notation(expected, output):
    assert is_passing(ek.number(), output, expected=expected)


@pytest.mark.parametrize(
    "output",
    [
        *(r"\sqrt{2}", "√2", r"3\sqrt{2}", r"\frac{\pi}{2}", r"\frac{2}{x}", r"2\pi", "π/2", "3^2"),
        *("2024-01-02", "1/1/2", "1:2", "1–2", "1.1.2", "v1.2", "x^2", "2 million", "3万2", "2/0"),
        *("2^n", "2₃", "2e9999", "1,2,2", "2" * 5000),
    ],
    ids=lambda output: output[:20],
)
def test_number_does_not_match_part_of_a_larger_expression(output):
    assert not is_passing(ek.number(), output, expected=2)


@pytest.mark.parametrize(
    "token", ["*", "_", "1,", "1 ", "111 ", "\\frac{", "$1", "not a ", "1e", "[a](", " [", "<a "]
)
def test_a_long_repeated_token_is_parsed_in_linear_time(token):
    output = "x" + token * 15_000 + "x"
    assert not is_passing(ek.number(), output, expected=7)
    assert not is_passing(ek.mentions(["a"]), output, expected="7")


TYPOGRAPHIC_VARIANTS = {"'": "'’ʼ", '"': '"“”„', "-": "-‐‑–−", " ": " \u00a0\u202f\u2009\n"}
WORDS = st.sampled_from(["we", "don't", "not", '"safe"', "safe", "unsafe", "follow-up", "5", "-15"])
SENTENCES = st.lists(WORDS, min_size=1, max_size=6).map(" ".join)


def compute_verdicts(outputs, scorers, **case):
    cases = [{"id": str(index), "output": output, **case} for index, output in enumerate(outputs)]
    run = ek.Suite(cases, ek.Recorded(), scorers).run()
    return [[score.passed for score in trial.scores] for trial in run]


@given(SENTENCES, st.lists(WORDS, min_size=1, max_size=2).map(" ".join), st.randoms())
def test_typography_and_emphasis_never_change_a_verdict(sentence, term, random):
    def randomize_typography(text):
        return "".join(
            random.choice(TYPOGRAPHIC_VARIANTS.get(character, character)) for character in text
        )

    def add_random_emphasis(word):
        delimiter = random.choice(["", "*", "**", "***", "_", "__", "`", "~~"])
        return delimiter + word[0] + delimiter

    emphasized_sentence = re.sub(r"\S+", add_random_emphasis, sentence)
    scorers = [ek.contains(term), ek.excludes(randomize_typography(term)), ek.mentions(["unsafe"])]
    scorers += [ek.number(column="total")]
    outputs = [
        sentence,
        randomize_typography(sentence),
        emphasized_sentence,
        randomize_typography(emphasized_sentence),
    ]
    plain_verdicts, *formatted_verdicts = compute_verdicts(
        outputs, scorers, expected="safe", total=-15
    )
    assert formatted_verdicts == [plain_verdicts] * 3
    assert plain_verdicts[0] != plain_verdicts[1]


@given(
    st.integers(1000, 10**13),
    st.sampled_from([",", "'", "’", "_", " ", "\u00a0", "\u202f", "{,}", r"\,", ",\\!", "٬"]),
    st.sampled_from(["{}", "It is ${}.", r"\boxed{{{}}}", "**{}** units", "答案是{}元"]),
)
def test_digit_grouping_never_changes_a_verdict(value, separator, template):
    grouped = f"{value:,}"
    fragments = [grouped[-3:], grouped.partition(",")[0]]
    scorers = [
        ek.number(),
        ek.mentions(),
        ek.contains([str(value), grouped]),
        ek.excludes(fragments),
    ]
    outputs = [template.format(number) for number in (value, grouped.replace(",", separator))]
    assert compute_verdicts(outputs, scorers, expected=value) == [[True] * 4] * 2


def test_typography_and_emphasis_do_not_change_similarity():
    assert is_passing(ek.similar(1), "We **don’t** owe $1,250", expected="We don't owe $1250")


@pytest.mark.parametrize(
    ("output", "value"), [("It is minus 5 outside", -5), ("9 minus 5", 5), ("3 dozen eggs", 36)]
)
def test_number_parses_sign_and_multiplier_words(output, value):
    assert is_passing(ek.number(), output, expected=value)


def test_mentions_distinguishes_labels_that_overlap():
    assert not is_passing(ek.mentions(["A", "B"]), "Grade: A-", expected="A")
    assert is_passing(ek.mentions(["A", "A-"]), "Grade: A-", expected="A-")
    assert is_passing(ek.mentions(["spam", "not spam"]), "It isn’t spam.", expected="not spam")
