"""Human labels: sampling outputs, storing the labels, and measuring a judge against them."""

from evalkit.labels.agreement import Agreement as Agreement
from evalkit.labels.agreement_rule import evaluate_agreement_rule as evaluate_agreement_rule
from evalkit.labels.judge_agreement import compute_run_agreement as compute_run_agreement
from evalkit.labels.judge_agreement import list_labelled_scorers as list_labelled_scorers
from evalkit.labels.spreadsheets import export_labels as export_labels
from evalkit.labels.spreadsheets import import_labels as import_labels
