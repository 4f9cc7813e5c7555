from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fgsm_jax import files
from fgsm_jax.training import records


def test_an_open_tensorboard_follows_the_run(tmp_path):
    writer, reader = records.Records(files.absolute(tmp_path)), EventAccumulator(str(tmp_path))
    history = []
    for epoch in (1, 2, 3):
        history.append({"epoch": epoch, "loss": 1 / epoch})
        writer.write(history)
        if epoch == 1:
            # TensorBoard's default data server holds the file open.
            (path,) = tmp_path.glob("events.*")
            inode = path.stat().st_ino
            link = tmp_path / "held-open"
            link.hardlink_to(path)
        assert [event.step for event in reader.Reload().Scalars("loss")] == [*range(1, epoch + 1)]
    assert path.stat().st_ino == inode and link.read_bytes() == path.read_bytes()
