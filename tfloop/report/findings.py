"""The page's tables about an assessment: confusions, wrong clips and classes."""

from typing import Any

from tfloop.analysis import mistakes
from tfloop.analysis.evaluation import Evaluation
from tfloop.analysis.scores import Scores
from tfloop.errors import listing
from tfloop.report import markup
from tfloop.report.markup import Html
from tfloop.util.formats import number

_MOST_IN_MATRIX = 20
_ROWS = 10
_HEADS = {
    "class": "Class",
    "support": "Support",
    "auc_roc": "AUC-ROC",
    "auc_pr": "Average precision",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "threshold": "Threshold",
    "precision_tuned": "Precision, tuned",
    "recall_tuned": "Recall, tuned",
    "f1_tuned": "F1, tuned",
}


def errors(assessment: Evaluation) -> Html:
    """Which classes and which clips the model gets wrong."""
    scored = assessment.scored
    if scored.exclusive and len(scored.classes) <= _MOST_IN_MATRIX:
        cards = [_confusion(scored), _wrong_class(scored)]
        # A large matrix needs the page's whole width.
        rows = [cards] if len(scored.classes) <= 10 else [[card] for card in cards]
    elif scored.exclusive:
        rows = [[_weakest(assessment), _confused_pairs(assessment)], [_wrong_class(scored)]]
    else:
        first = _confusion(scored) if scored.binary else _weakest(assessment)
        rows = [[first, _misses(scored)], [_false_alarms(scored)]]
    return markup.section("Errors", *(markup.grid("tables", row) for row in rows))


def classes(assessment: Evaluation) -> Html:
    """Every class's figures."""
    rule = "by arg-max" if assessment.scored.exclusive else "at probabilities above 0.5"
    note = (
        f"Precision, recall and F1 are taken {rule}. A dash marks a figure that is undefined; "
        "the macro means leave it out."
    )
    if assessment.thresholds is not None:
        note += " Tuned figures are taken at each class's own threshold."
    content = _class_table(assessment.per_class, list(assessment.per_class[0]))
    return markup.section("Classes", markup.card("Figures for each class", content, note))


def _class_table(rows: list[dict[str, Any]], keys: list[str]) -> Html:
    def cell(key: str, value: Any) -> str:
        if key == "auc_pr":
            return markup.with_bar(number(value), value)
        return value if key == "class" else number(value)

    body = ([cell(key, row[key]) for key in keys] for row in rows)
    return markup.table([_HEADS[key] for key in keys], body)


def _weakest(assessment: Evaluation) -> Html:
    rows = assessment.weakest(_ROWS)
    content = _class_table(rows, ["class", "support", "auc_roc", "auc_pr"])
    return markup.card("Weakest classes", content, "By average precision.") if rows else Html()


def _confusion(scored: Scores) -> Html:
    names = ["negative", "positive"] if scored.binary else scored.classes
    content = markup.matrix(names, mistakes.confusion_matrix(scored).tolist())
    return markup.card("Confusion matrix", content, "Rows are true classes, columns predicted.")


def _confused_pairs(assessment: Evaluation) -> Html:
    scored, support = assessment.scored, [row["support"] for row in assessment.per_class]
    rows = [
        [scored.classes[true], scored.classes[said], f"{count:,} of {support[true]:,}"]
        for true, said, count in mistakes.confused_pairs(scored, _ROWS)
    ]
    note = "By the number of clips."
    return _listed("Most confused pairs", note, ["True class", "Predicted", "Clips"], rows)


def _wrong_class(scored: Scores) -> Html:
    note = "The wrong predictions with the highest probability."
    return _wrongly_predicted(scored, "Most confidently wrong clips", note, "True class")


def _false_alarms(scored: Scores) -> Html:
    note = "Absent classes with the highest probability. Some may be missing labels."
    return _wrongly_predicted(scored, "Most confidently wrong clips: false alarms", note, "Labels")


def _wrongly_predicted(scored: Scores, title: str, note: str, truth: str) -> Html:
    rows = [
        [scored.ids[clip], _labels(scored, clip), scored.classes[column], number(probability, 4)]
        for clip, column, probability in mistakes.false_alarms(scored, _ROWS)
    ]
    return _listed(title, note, ["Clip", truth, "Predicted", "Probability"], rows)


def _misses(scored: Scores) -> Html:
    rows = [
        [scored.ids[clip], scored.classes[column], number(probability, 4)]
        for clip, column, probability in mistakes.misses(scored, _ROWS)
    ]
    title, note = "Most confidently wrong clips: misses", "Labels with the lowest probability."
    return _listed(title, note, ["Clip", "Missed", "Probability"], rows)


def _labels(scored: Scores, clip: int) -> str:
    names = [name for name, has in zip(scored.classes, scored.labels[clip : clip + 1][0]) if has]
    # Class names often hold commas.
    return listing(names, most=4, separator="; ") or "none"


def _listed(title: str, note: str, head: list[str], rows: list[list[str]]) -> Html:
    if not rows:
        return markup.card(title, markup.tag("p", "None."))
    return markup.card(title, markup.table(head, rows, text_columns=len(head) - 1), note)
