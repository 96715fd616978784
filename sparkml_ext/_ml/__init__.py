"""The pyspark.ml face of the library.

params, checks, shared       how a param is declared, and those that all estimators have
estimator, model, summary    the templates of fit and transform; `gradient` adds to them
forest, linear, network      each family's params, estimator and model
evaluator                    the template of `evaluators` and `classification_evaluator`
learner                      StreamingLearner
classic, classic_learner     runMiniBatchSGD, and MLlib's streaming algorithms
persistence                  save and load
to_mllib, from_mllib, importances   the model methods of those names
"""

import sparkml_ext._pyspark  # noqa: F401
