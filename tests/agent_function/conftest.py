import pytest

from tracegym import TracegymWarning


@pytest.fixture
def no_warning(recwarn):
    """An "error" filter would not do: tracegym logs a warning that would raise."""
    yield
    assert [str(each.message) for each in recwarn if each.category is TracegymWarning] == []
