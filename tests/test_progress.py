import threading

from uda_jax import progress


def test_long_work_says_that_it_is_going_on_and_short_work_is_silent(monkeypatch, capsys):
    with progress.elapsed_shown("Short"):
        pass
    assert not capsys.readouterr().err
    shown, lines = threading.Event(), []
    monkeypatch.setattr(progress, "_SILENT_SECONDS", 0)
    monkeypatch.setattr(progress.tqdm, "write", lambda text, file: (lines.append(text), shown.set()))
    with progress.elapsed_shown("Voting"):
        assert shown.wait(60)
    assert lines[0].startswith("Voting")
