"""What a language model is trained and judged on beside running text."""

import copy

import pytest
import torch
import transformers

from slimgate.core.config.recipe import QuantizeConfig
from slimgate.core.config.settings import make_recipe
from slimgate.core.data.batch import Batch
from slimgate.core.feeding.feed import Feed, open_reader
from slimgate.core.feeding.teacher_chats import REPORTED_PROMPTS, training_chats, write_chats
from slimgate.core.measure.evaluation import evaluate
from slimgate.core.measure.recall import Recall
from slimgate.core.precision.shipping import ship
from slimgate.core.run import stages
from slimgate.core.runtimes.export import export_onnx
from slimgate.core.runtimes.quantize import PrecisionPlan
from tests.chat_models import LENGTH, chat_teacher
from tests.support import make_data, make_feed, same_weights
from tests.tasks import write_jsonl
from tests.texts import text_teacher, write_prose

CPU = torch.device("cpu")


@pytest.fixture
def instruct(tmp_path):
    return chat_teacher(tmp_path / "model")


def test_the_teachers_answers_are_those_of_transformers(instruct, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    library = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    chats = write_chats(instruct, REPORTED_PROMPTS[:3], CPU, LENGTH)
    assert len(chats) == 3
    for chat in chats:
        asked = [{"role": "user", "content": chat.prompt}]
        inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
        assert library.generate(**inputs, max_new_tokens=len(chat.answer))[0].tolist() == chat.opening + chat.answer


def test_chats_are_mixed_into_running_text_unless_the_user_has_or_wants_none(instruct, tmp_path):
    def data_for(path, **settings):
        keys = {"model.id": str(tmp_path / "model"), "data.path": str(path), "target.speedup": 2}
        return stages.fingerprint(make_recipe({}, keys | settings))[1]

    def share_of_chats(inputs):
        return (inputs.tensors["input_ids"][:, 0] == 4).float().mean()

    prose = write_prose(tmp_path / "a.txt")
    feed = Feed(data_for(prose), instruct)
    assert 0.2 < share_of_chats(feed.batch("test", 0, 200).inputs) < 0.4
    with feed.holdout as holdout:
        assert not any(share_of_chats(batch.inputs) for batch in holdout)
    texts = map(instruct.spec.preprocessing.bare_tokenizer().decode, training_chats(instruct, CPU, 0))
    assert not [text for text in texts if text.startswith(tuple(REPORTED_PROMPTS))]

    rows = [{"messages": [{"role": "user", "content": "the film " * number}]} for number in range(1, 60)]
    assert not data_for(write_jsonl(tmp_path / "chats.jsonl", rows)).teacher_chats
    assert not data_for(prose, **{"data.only_similar_text": True}).teacher_chats


def test_the_report_shows_a_student_whose_answers_loop(instruct, tmp_path):
    split = make_data(write_prose(tmp_path / "a.txt"), task="text-generation").holdout
    same = evaluate(instruct, export_onnx(instruct), split, "cpu", unlike_text=True).chats
    assert (same.answers, same.student_loops) == (len(REPORTED_PROMPTS), same.teacher_loops) and same.kl < 1e-4

    broken = copy.deepcopy(instruct.model)
    for layer in broken.model.model.layers:  # The tied head then sees little but the last token, and repeats it.
        for last in (layer.mlp.down_proj, layer.self_attn.o_proj):
            last.weight.data *= 0
            last.bias.data *= 0
    broken.head.weight.data[4] = 0.5 * broken.head.weight.data[300]
    found = evaluate(instruct, export_onnx(instruct.with_model(broken)), split, "cpu", unlike_text=True).chats
    assert found.student_loops == found.answers > found.teacher_loops and found.kl > 0.1


def test_recall_counts_rare_tokens_that_return_after_another_token(tmp_path):
    teacher = text_teacher(tmp_path / "model", "llama")
    (path := tmp_path / "a.txt").write_text("".join(f"a a a film a a a {word}\n" for word in ["was", "is", "it"] * 300))
    split = make_data(path, task="text-generation").train
    recall = Recall(open_reader(split, teacher.spec, CPU).batches())
    # Token 4 is common. The second 7 follows the same token as the first, and the third and the second 8 do not.
    text = [0, 4, 7, 8, 4, 7, 9, 7, 4, 8]
    batch = Batch(teacher.spec.preprocessing.pad([text]), torch.tensor([[*text[1:], -1]]))
    right = torch.nn.functional.one_hot(batch.targets, 20).float().log()
    recall.add(batch, torch.cat([right[:-1], torch.zeros(1, 20)]), right)
    assert (recall.mean("student"), recall.mean("teacher")) == pytest.approx(((1 + 1 / 20) / 2, 1.0))


def test_rounding_leaves_the_model_alone(tmp_path):
    teacher = text_teacher(tmp_path / "model", "llama")
    before, feed = copy.deepcopy(teacher.model), make_feed(teacher, write_prose(tmp_path / "a.txt"))
    shipped = ship(teacher, PrecisionPlan(name="w4"), feed, QuantizeConfig(samples=16))
    assert same_weights(teacher.model, before) and shipped.model is teacher.model
