from nodewise.cluster.agent import protocol
from nodewise.core.config.secrets import Secrets


def _decode(text):
    decoder = protocol.Decoder()
    return [message for line in text.split("\n")[:-1] if (message := decoder.feed(line))]


def test_a_long_message_goes_in_lines_that_srun_does_not_cut():
    message = {"kind": "note", "text": "文\n\x1e." * 900}
    assert max(len(line.encode()) for line in protocol.encode(message).split("\n")) < 1000
    assert _decode(protocol.encode(message)) == [message]


def test_other_output_is_logged_and_harms_no_message():
    found = _decode("Loading cuda/12.8\nno line end" + protocol.encode({"kind": "hello"}))
    assert found == [{"kind": "log", "text": "Loading cuda/12.8"}, {"kind": "hello"}]


def test_secrets_are_known_from_variables_setup_lines_and_addresses(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "first-1")
    secrets = Secrets(
        {"HF_TOKEN": "second-2", "TOKENIZERS_PARALLELISM": "public"},
        ["export DB_PASSWORD='third 3'; hf auth login --token fourth-4"],
    )
    text = "first-1 second-2 third 3 fourth-4 https://me:fifth@host/ public"
    assert secrets.hide(text) == f"{'(hidden) ' * 4}https://(hidden)@host/ public"
