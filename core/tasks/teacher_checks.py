"""Make sure that the teacher knows the data's classes. If not, no score of its student would mean anything."""

import json
import math
import shlex
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
from scipy.optimize import linear_sum_assignment

from slimgate.core.base.errors import InputError
from slimgate.core.base.progress import log, track
from slimgate.core.data.dataset import Sample
from slimgate.core.feeding.feed import Feed, open_reader
from slimgate.core.feeding.inference import folded_copy, held_out_logits, held_out_quality, infer
from slimgate.core.models.bundle import Bundle
from slimgate.core.models.scores import LEAST_SKILL

_FALSE_ALARM = 0.01
# The most samples of a class, and of all classes together.
_GLANCE, _CLOSE_LOOK, _SEARCH = (8, 512), (32, 2048), (2048, 2048)
_SHOWN = 4


def check_teacher(teacher: Bundle, feed: Feed, trained_here: bool) -> None:
    labels, quality = teacher.spec.labels, held_out_quality(teacher, feed)
    answers = {answer for logits, _ in held_out_logits(teacher, feed) for answer in logits.compute().argmax(1).tolist()}
    quiz = _Quiz(teacher, feed)
    if len(answers) == 1 and len(quiz.classes) != 1:
        # One class may just be rare.
        answers |= set(np.flatnonzero(quiz.ask(quiz.classes or [None], *_SEARCH).sum(0)).tolist())
    constant = f"The teacher answers {labels[min(answers)]} to every sample that was tried"
    if quality.accuracy is None or quality.per_class is None:
        if len(answers) == 1:
            log.warning("%s, so agreement with it shows nothing. Use data with all of its classes.", constant)
        return
    log.info("The teacher gets %.1f%% of the held-out samples right.", 100 * quality.accuracy)

    cause = "It has not learnt these classes; raise train_teacher.steps or check the labels."
    if not trained_here:
        _check_order(quiz, labels)
        cause = (
            "Likely causes: class names that mean something else to the model, model.labels in the wrong "
            "order, or an unsuitable input size. To train it on this data, set train_teacher.enabled=true."
        )
    if len(answers) == 1 and len(quiz.classes) > 1:
        raise InputError(f"{constant}, which is near chance. {cause}")
    # A mean over classes, or always answering the commonest one would pass.
    accuracy, chance = statistics.fmean(quality.per_class.values()), 1 / len(labels)
    least = chance + LEAST_SKILL * (1 - chance)
    if accuracy < least and not trained_here:
        # A rare class has few held-out samples, and one miss must not stop the run.
        counts = quiz.ask(quiz.classes, *_CLOSE_LOOK)
        accuracy = (counts[:, quiz.classes].diagonal() / counts.sum(1)).mean()
    if accuracy < least:
        raise InputError(f"The teacher is near chance on this data: {accuracy:.1%} against {chance:.1%}. {cause}")
    ((largest, count),) = Counter(sample.label for sample in feed.data.holdout.samples).most_common(1)
    if len(quiz.classes) > 1 and quality.accuracy <= count / len(feed.data.holdout.samples):
        log.warning("Always answering %s scores as well as the teacher, so judge the student class by class.", largest)


class _Quiz:
    """Asks the teacher about some samples of each class. The held-out ones alone may be too few."""

    def __init__(self, teacher: Bundle, feed: Feed) -> None:
        self._teacher, self._feed = teacher, feed
        outputs = {label: output for output, label in enumerate(teacher.spec.labels)}
        self.samples: dict[int | None, list[Sample]] = defaultdict(list)
        for sample in feed.data.holdout.samples + feed.data.train.samples:
            self.samples[None if sample.label is None else outputs[sample.label]].append(sample)
        self.classes = sorted(output for output in self.samples if output is not None)

    def ask(self, classes: Iterable[int | None], most_of_each: int, most: int) -> np.ndarray:
        """How often it gives each answer, as (class, output)."""
        feed, spec, groups = self._feed, self._teacher.spec, [self.samples[output] for output in classes]
        each = min(most_of_each, max(1, most // len(groups)))
        groups = [group[:: max(1, len(group) // each)][:each] for group in groups]
        rows = [row for row, group in enumerate(groups) for _ in group]
        split = feed.data.train.model_copy(update={"samples": [sample for group in groups for sample in group]})
        batches, model = open_reader(split, spec, feed.device).batches(), folded_copy(self._teacher, feed.device)
        counts = np.zeros((len(groups), len(spec.labels)), int)
        for indices, batch in zip(batches.groups, track(batches, "checking the teacher"), strict=True):
            answers = infer(model, batch.inputs, feed).compute().argmax(1).tolist()
            np.add.at(counts, ([rows[index] for index in indices], answers), 1)
        return counts


def _check_order(quiz: _Quiz, labels: list[str]) -> None:
    """Stop when the classes fit other outputs far better than their own."""
    classes = suspects = np.array(quiz.classes)
    if sum(map(len, quiz.samples.values())) <= len(classes) * math.log2(len(classes)):
        return  # Too few to single out one order among so many.
    for amounts in (_GLANCE, _CLOSE_LOOK):
        counts = quiz.ask(suspects.tolist(), *amounts)[:, suspects]
        moves = better_outputs(counts)
        if not moves:
            return
        asked, suspects = suspects, suspects[sorted(moves)]
    if is_significant(counts, moves, len(classes)):
        renamed = {asked[new]: labels[asked[old]] for old, new in moves.items()}
        examples = ", ".join(f"{labels[output]} for {name}" for output, name in list(renamed.items())[:_SHOWN])
        fix = json.dumps([renamed.get(output, label) for output, label in enumerate(labels)], ensure_ascii=False)
        raise InputError(
            f"The labels are in the wrong order for {len(moves)} classes: the teacher answers {examples}. "
            f"Mend the data, or name the outputs with --set {shlex.quote(f'model.labels={fix}')} "
            "(if the head was narrowed, keep the names of the other outputs in their places)."
        )


def better_outputs(counts: np.ndarray) -> dict[int, int]:
    """The rows of a confusion matrix that would be right twice as often by trading columns, and their new ones."""
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    rows, best = linear_sum_assignment(shares + 1e-6 * np.eye(len(counts)), maximize=True)
    return {
        int(row): int(best[row])
        for cycle in _cycles(dict(zip(rows, best, strict=True)))
        if shares[cycle, best[cycle]].mean() > max(2 * shares[cycle, cycle].mean(), shares[cycle, cycle].mean() + 0.25)
        for row in cycle
    }


def is_significant(counts: np.ndarray, moves: dict[int, int], classes: int) -> bool:
    """A sign test of each cycle and of all together, corrected for the number of ways to move so many classes."""
    from scipy import stats

    for rows in [*_cycles(moves), list(moves)]:
        won, lost = counts[rows, [moves[row] for row in rows]].sum(), counts[rows, rows].sum()
        ways = math.log(math.perm(classes, len(rows))) - math.log(2)
        if stats.binom.logsf(won - 1, won + lost, 0.5) + ways < math.log(_FALSE_ALARM):
            return True
    return False


def _cycles(moves: dict[int, int]) -> list[list[int]]:
    left, cycles = dict(moves), []
    while left:
        cycles.append(cycle := [next(iter(left))])
        while (row := left.pop(cycle[-1])) in left:
            cycle.append(row)
    return cycles
