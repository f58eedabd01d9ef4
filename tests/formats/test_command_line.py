import os

from hotseat.formats.command_line import CommandLine


def test_fingerprint_changes_with_model_file_but_not_with_log_file(tmp_path):
    model, log = tmp_path / "blob", tmp_path / "log"
    model.touch()
    command = CommandLine(["server", "-m", str(model), "--log", str(log)], {})
    before = command.compute_fingerprint()
    log.write_text("more")
    assert command.compute_fingerprint() == before
    os.utime(model, (1, 1))
    assert command.compute_fingerprint() != before
