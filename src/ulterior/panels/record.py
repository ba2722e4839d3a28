"""What a fit keeps of its model file, by which it reads new rows and answers what-ifs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from ulterior.core.archive.file import Saveable
from ulterior.core.errors import InputError
from ulterior.core.text import listing, name_key, suggestion
from ulterior.imitate.maxent.irl import MaxEntFit
from ulterior.imitate.maxent.steps import StepsInNewStates
from ulterior.io.steps.logs import StepFormat
from ulterior.io.tables.sources import TableSource
from ulterior.model.demonstrations import Demonstrations
from ulterior.model.expressions import Expression, is_text
from ulterior.model.features import Features
from ulterior.model.mdp import MDP
from ulterior.model.recipe import check_spelled_as
from ulterior.panels.choice_sets import ChoiceSets, read_choices
from ulterior.panels.features import PanelFeatures, Reading
from ulterior.panels.model_file import TIMES, ModelFile
from ulterior.panels.reading import read_panel, table_rows
from ulterior.panels.states import StateSpace, read_states


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Panel(Saveable):
    """A model file with the bins, categories and counted moves that its panel gave.

    Attributes:
        contents: The model file's keys.
        texts: The columns that held text.
    """

    contents: dict[str, Any]
    form: StepFormat
    texts: tuple[str, ...]
    space: StateSpace | ChoiceSets
    features: PanelFeatures

    @cached_property
    def model(self) -> ModelFile:
        return ModelFile.of(self.contents)

    @cached_property
    def variables(self) -> dict[str, NDArray[Any]]:
        """Each state's value of each variable, by name: for a bin, its lower edge.

        For one-shot choices they are a wide table's columns; a long one has none.
        """
        return self.space.variables(self.model)

    @property
    def columns(self) -> dict[str, str]:
        """The user's names for columns."""
        return self.form.columns

    def steps_for(
        self, fit: MaxEntFit, source: TableSource, columns: Mapping[str, str], changes: Any
    ) -> Demonstrations:
        """Return the decisions in new rows; see `read_like`."""
        found = self.read(fit, source, self.form.with_changes(columns, changes), True)
        mdp, features = found.mdp, self.features.of(self.model, found)
        log: Demonstrations = found.log
        if isinstance(self.space, ChoiceSets):
            both = StepsInNewStates.after(fit.features, log, features)
            record = replace(self, space=self.space.followed_by(found.space, both.mdp.states))
            return StepsInNewStates.of(both, both.mdp, both.features, record)
        if mdp.n_states == fit.mdp.n_states and mdp.horizon is None:
            return log
        return StepsInNewStates.of(log, mdp, features, replace(self, space=found.space))

    def read(
        self, fit: MaxEntFit, source: TableSource, form: StepFormat, with_choices: bool
    ) -> Reading:
        """Return new rows, in the fit's bins and with its moves."""
        is_counted = isinstance(self.space, StateSpace) and bool(self.space.counted)
        names = getattr(fit, "pooled", fit).names  # A foreseen drift extends them.
        if list(names) != self.features.names or is_counted != bool(fit.mdp.factors):
            raise InputError(
                "This fit has other features or moves than its model's, so it cannot read rows."
            )
        panel = read_panel(source, self.model, form, self.texts, with_choices=with_choices)
        fitted_labels = self.space.categories(self.model) | {"action": fit.mdp.actions}
        for name, column in panel.read.labels.items():
            if name in fitted_labels and is_text(column):
                header, rows = panel.read.table.header(name), table_rows(self.model, panel.read)
                check_spelled_as(header, column, fitted_labels[name], rows)
        if isinstance(self.space, ChoiceSets):
            return read_choices(panel, self.model, form, fit.mdp.actions, with_choices)
        assert isinstance(fit.demonstrations, Demonstrations)
        fitted = self.space, fit.mdp, fit.demonstrations
        return read_states(panel, self.model, form, fitted, with_choices)

    @cached_property
    def changeable(self) -> list[str]:
        """The columns that the features or the options on offer depend on."""
        used = (
            self.model.meaning(name) for _, each in self.model.of_choices() for name in each.names
        )
        return [name for name in dict.fromkeys(used) if name not in ("action", *TIMES)]

    def changed(self, mdp: MDP, changes: Mapping[str, Expression]) -> tuple[MDP, Features]:
        """Return a fit's `mdp` and its features after a change to some columns.

        The states stay the same. In one-shot choices, options may come and go.
        """
        used = self.changeable
        for name, expression in changes.items():
            for each in [name, *expression.names] if self.model.variables else [name]:
                known = used if each is name else [*self.variables, "action"]
                if name_key(self.model.meaning(each)) not in map(name_key, known):
                    raise InputError(
                        f"{name} = {expression.text}: the features use no column {each!r}."
                        f"{suggestion(each, known)} They use {listing(used, 12)}."
                    )
            texts = {name_key(n): of for n, of in self.space.categories(self.model).items()}
            labels = texts.get(name_key(name)) if isinstance(expression.value, str) else None
            if labels and expression.kind == "constant" and labels.find([expression.value])[0] < 0:
                raise InputError(
                    f"{name} = {expression.text}: it never has that value."
                    f"{labels.suggest(expression.value)} It has {listing(map(repr, labels), 8)}."
                )
        found = self.space.after(self.model, mdp, changes)
        return found.mdp, self.features.of(self.model, found)

    def __repr__(self) -> str:
        return f"Panel({listing(each.name for each in self.model.variables) or 'one-shot choices'})"
