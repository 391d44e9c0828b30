"""Rules turn facts into findings. They run nothing. Each module holds one family of codes."""

from outsan.checks.rules import (
    data,
    metrics,
    outputs,
    ranks,
    running,
    saving,
    script,
    tokens,
    training,
    weights,
)
from outsan.checks.rules.rule import Rule

# In the order of a report.
_FAMILIES = (outputs, training, data, tokens, running, metrics, saving, weights, script, ranks)
RULES = [each for family in _FAMILIES for each in vars(family).values() if isinstance(each, Rule)]
CODES = tuple(dict.fromkeys(rule.code for rule in RULES))
CHECK_CODES = tuple(dict.fromkeys(rule.code for rule in RULES if not rule.stage))
# The codes that only a rehearsal reports, each with the stage that has to run for it.
REHEARSAL_CODES = {rule.code: rule.stage for rule in RULES if rule.code not in CHECK_CODES}
