"""The model that corrects a student, and what it may cost."""

from tracegym.core.benchmark import Benchmark
from tracegym.core.protocols import Model
from tracegym.core.specs import ModelSpec, open_model
from tracegym.pipeline.inputs import hf_name, mark_of_model
from tracegym.pipeline.run_settings import SpendingSettings
from tracegym.pipeline.training import check_model
from tracegym.plugins.models.expert import Expert
from tracegym.rollouts.spending import Budget, Metered, no_price, price_of


class Teacher:
    """Checked at once. A local model's weights are loaded only by `open`."""

    def __init__(self, spec: ModelSpec, benchmark: Benchmark, spending: SpendingSettings) -> None:
        self._spec, self._prices = spec, spending.prices
        if spec == "expert":
            self._model: Model | None = Expert(corrects=True).for_benchmark(benchmark)
        else:
            self._model = check_model(spec, benchmark)
        self.name = self._model.name if self._model else f"hf:{hf_name(spec)}"
        #: Changes when the teacher does.
        self.mark = self.name, mark_of_model(spec)
        self.is_paid = bool(self._prices or (self._model and price_of(self._model)))
        if spending.max_cost is not None and not self.is_paid:
            raise no_price(self.name)

    def open(self, budget: Budget) -> Model:
        model = self._model or open_model(self._spec)
        return Metered(model, price, budget) if (price := price_of(model, self._prices)) else model
