"""Trains the click model on parameter servers, and adds and removes some while it does."""

import argparse
import tempfile

import click_logs
import click_model
import keras
import tensorflow as tf

import tf_embedvar as ev


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=50_000, help="to generate")
    train, held_out = click_logs.generate(max(parser.parse_args().examples, 2000)).split()

    def share_of(log: click_logs.ClickLog):
        def dataset_fn(context: tf.distribute.InputContext) -> tf.data.Dataset:
            batches = click_model.batches(log)
            return batches.shard(context.num_input_pipelines, context.input_pipeline_id)

        return dataset_fn

    with ev.distribute.local_cluster(2, 2) as cluster, tempfile.TemporaryDirectory() as folder:
        trainer = ev.distribute.Trainer(cluster, click_model.make_model)
        (spare,), steps = cluster.start(), len(train) // 128
        plan = {steps // 3: [*trainer.ps, spare], 2 * steps // 3: [spare]}

        def scale(batch: int, logs: dict) -> None:
            if batch in plan:
                trainer.scale(ps=plan[batch])
                print(f"After step {batch}, the servers are {trainer.ps}")

        callbacks = [
            keras.callbacks.LambdaCallback(on_train_batch_end=scale),
            ev.callbacks.IncrementalCheckpoint(folder),  # which a lost server is recovered from
        ]
        trainer.fit(share_of(train), callbacks=callbacks, verbose=2)
        print(f"AUC: {trainer.evaluate(share_of(held_out), verbose=0)['auc']:.4f}")


if __name__ == "__main__":
    main()
