"""Optimizers with Keras's arguments, defaults and formulas.

On a table, an update is lazy: it changes only the keys of the batch, and only their slots.
"""

import keras

from tf_embedvar.optimizers.base import TableOptimizer

serializable = keras.saving.register_keras_serializable("tf_embedvar")


@serializable
class SGD(TableOptimizer, keras.optimizers.SGD):
    """`keras.optimizers.SGD`, for tables too. With momentum, its slot is `momentum`."""

    formula = "SGD"
    formula_settings = ("momentum", "nesterov")


@serializable
class Adagrad(TableOptimizer, keras.optimizers.Adagrad):
    """`keras.optimizers.Adagrad`, for tables too. Its slot is `accumulator`."""

    formula = "Adagrad"
    formula_settings = ("initial_accumulator_value", "epsilon")


@serializable
class RowWiseAdagrad(TableOptimizer, keras.optimizers.Adagrad):
    """Adagrad with one `accumulator` for a whole row, of the mean squared gradient.

    It nearly halves a table's memory. Dense weights get plain Adagrad, whose arguments it takes.
    """

    formula = "RowWiseAdagrad"
    formula_settings = Adagrad.formula_settings


@serializable
class Adam(TableOptimizer, keras.optimizers.Adam):
    """`keras.optimizers.Adam`, for tables too.

    Its slots are `momentum`, `velocity` and, with `amsgrad`, `velocity_hat`. The bias correction
    follows `iterations`, so a key that comes late gets that of a late step.
    """

    formula = "Adam"
    formula_settings = ("beta_1", "beta_2", "epsilon", "amsgrad")


@serializable
class AdamW(TableOptimizer, keras.optimizers.AdamW):
    """`keras.optimizers.AdamW`, for tables too. A row decays only in steps that train it."""

    formula = "AdamW"
    formula_settings = Adam.formula_settings


@serializable
class Ftrl(TableOptimizer, keras.optimizers.Ftrl):
    """`keras.optimizers.Ftrl`, for tables too. Its slots are `accumulator` and `linear`."""

    formula = "Ftrl"
    formula_settings = (
        "learning_rate_power",
        "initial_accumulator_value",
        "l1_regularization_strength",
        "l2_regularization_strength",
        "l2_shrinkage_regularization_strength",
        "beta",
    )
