import gc
import itertools

import pytest
import tensorflow as tf

from tf_embedvar.distribute import WorkQueue

NAMES = [f"file{number}" for number in range(9)]


def names_in(dataset):
    return (name.decode() for name in dataset.as_numpy_iterator())


def test_readers_share_each_epoch_in_an_order_of_its_own():
    queue = WorkQueue(NAMES, num_epochs=2, seed=1)
    dataset = queue.input_dataset()
    readers = [names_in(dataset), names_in(dataset), names_in(queue.input_dataset())]
    taken = [x for turn in itertools.zip_longest(*readers) for x in turn if x is not None]
    assert sorted(taken[:9]) == sorted(taken[9:]) == NAMES and NAMES != taken[:9] != taken[9:]
    assert list(names_in(WorkQueue(NAMES, 2, seed=1).input_dataset())) == taken
    with pytest.raises(tf.errors.OutOfRangeError):
        queue.take()


def test_a_dropped_readers_file_is_handed_out_again():
    queue = WorkQueue(NAMES, shuffle=False)
    reader = names_in(queue.input_dataset())
    assert [next(reader), next(reader)] == NAMES[:2]
    del reader
    gc.collect()
    assert list(names_in(queue.input_dataset())) == NAMES[1:]


def test_a_checkpoint_has_the_position_the_order_and_the_open_file(tmp_path):
    queue = WorkQueue(NAMES, num_epochs=None)
    reader = names_in(queue.input_dataset())
    *_, open_file = itertools.islice(reader, 12)
    path = tf.train.Checkpoint(queue=queue).write(str(tmp_path / "ckpt"))
    restored = WorkQueue(NAMES, num_epochs=None)
    tf.train.Checkpoint(queue=restored).read(path).assert_consumed()
    expected = [open_file, *itertools.islice(reader, 20)]
    assert list(names_in(restored.input_dataset().take(21))) == expected
    with pytest.raises(Exception, match="another list of files"):
        tf.train.Checkpoint(queue=WorkQueue(NAMES[1:])).read(path)


@pytest.mark.parametrize("arguments", [([],), ("one.txt",), (NAMES, 0), (NAMES, 1, True, -1)])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match="WorkQueue"):
        WorkQueue(*arguments)


def test_in_a_coordinators_own_loop_a_lost_workers_file_goes_to_the_other(connect):
    cluster, queue = connect(1, 2), WorkQueue(["", *NAMES], shuffle=False)
    strategy = tf.distribute.ParameterServerStrategy(cluster)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    iterators = iter(coordinator.create_per_worker_dataset(queue.input_dataset))
    take = tf.function(lambda iterator: next(iterator))
    assert coordinator.schedule(take, [iterators]).fetch() == b""

    make = tf.function(queue.input_dataset)
    with tf.device("/job:worker/task:0"):
        survivor = iter(make())
    with tf.device("/job:worker/task:1"):
        doomed = iter(make())
        assert take(doomed) == b"file0"
    cluster.kill(cluster.cluster_spec().task_address("worker", 1))
    with tf.device("/job:worker/task:0"):
        taken = [take(survivor).numpy().decode() for _ in range(9)]
        assert taken[:8] == NAMES[1:] and taken[8] in ("", "file0")
