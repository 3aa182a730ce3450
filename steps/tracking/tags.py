"""The names of slimgate's aliases and tags. They are stored, and users filter by them."""

CHAMPION, CHALLENGER, PENDING = "champion", "challenger", "pending"

# These are tags of runs.
KIND = "slimgate.kind"  # `run`, `sweep` or `explore`.
RUN_KEY = "slimgate.run"  # This is also the name of the ZenML run.
VERSION = "slimgate.version"
ERROR = "slimgate.error"
START = "slimgate.start"  # The route that it took, and the version that it kept or was offered.

# These are tags of runs and versions.
TEACHER = "slimgate.teacher_sha256"
DATA_PATH, DATA = "slimgate.data", "slimgate.data_sha256"
SOURCE = "slimgate.source_sha256"  # This covers the teacher with its settings and its preprocessing.
MACHINE = "slimgate.hardware_sha256"  # It covers the CPU beside a GPU too.
REPORTING_SETS = "slimgate.reporting_sets_sha256"
CODE, LIBRARIES, HARDWARE = "slimgate.code_sha256", "slimgate.libraries_sha256", "slimgate.hardware"
VERDICT = "slimgate.verdict"
DECISION = "slimgate.decision"
REASON = "slimgate.reason"

# These are tags of versions.
RESULT = "slimgate.result"  # Covers the bundle and its figures.
BUNDLE = "slimgate.bundle_sha256"
INPUTS = "slimgate.inputs_sha256"  # The same for a model that is trained again from the same teacher, data and recipe.
# This is absent where the first release hashed the data, copies and spellings included.
DATA_RULES = "slimgate.data_rules"
RIVAL = "slimgate.rival"  # The champion at the time of the decision.
CONTEST = "slimgate.contest"
BROKEN = "slimgate.broken"
SCORE = "slimgate.score."  # Followed by the time.

# These are tags of registered models. A number follows this one.
HISTORY = "slimgate.history."
