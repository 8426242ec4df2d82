import torch

from nodewise.cli.terminal_text import visible
from nodewise.trainer.conversation import Conversation, Prompting
from tests.support.chat import greedy_answer, printed
from tests.support.ranks import on_ranks


def _ask(folder, device):
    conversation, pieces = Conversation(folder, Prompting()), []
    ids = conversation.prompt_ids("hi")
    conversation.answer("hi", pieces.append, 12, 0)
    return ids, "".join(pieces), torch.cuda.memory_allocated()


def test_it_takes_the_gpu_and_answers_as_the_cpu_does(tiny_model):
    folder = tiny_model("mistral")
    ((ids, answer, held),) = on_ranks(1, _ask, folder, accelerator="cuda")
    assert held > (folder / "model.safetensors").stat().st_size / 2
    assert visible(answer) + "\n" == printed(greedy_answer(folder, ids))
