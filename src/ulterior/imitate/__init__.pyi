from .maxent import maxent_irl as maxent_irl
from .maxent_fit import MaxEntFit as MaxEntFit
