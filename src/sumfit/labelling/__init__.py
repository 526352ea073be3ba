"""The labelling page, in which a person labels a file while a model learns from each answer.

    page/ -> server.py -> actions.py, views.py, results.py -> Project -> Journal, Learner

A decision is tried on the model, written to the ``Journal``, and only then acknowledged. The
model is saved a moment later. Since it follows from the journal, a ``Learner`` can always bring it
back into step. All that is slow is done in ``background.py``.
"""
