from .checkpoints import Checkpoint as Checkpoint
from .estimation import estimate as estimate
from .inference import Scores as Scores
from .objective import Curvature as Curvature
from .objective import Objective as Objective
from .results import Estimate as Estimate
from .results import Fit as Fit
