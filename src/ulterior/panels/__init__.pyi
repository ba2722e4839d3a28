from .fitting import fit_panel as fit_panel
from .fitting import predict as predict
from .record import Panel as Panel
