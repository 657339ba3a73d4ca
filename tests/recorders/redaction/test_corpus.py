"""Secrets are found in the forms in which people write them, and ordinary text is left alone."""

import json

import pytest

from tests.recorders.redaction.corpus import FORMS, ORDINARY
from tracegym.recorders.redaction import Redactor
from tracegym.recorders.redaction.placeholders import PLACEHOLDER


@pytest.mark.parametrize(("form", "secrets"), FORMS, ids=[repr(form) for form, _ in FORMS])
def test_the_secret_goes_and_its_surroundings_stay(form, secrets):
    for secret in secrets:
        clean = Redactor().text(text := form.replace("@@", secret, 1))
        # A dash before a password may be its first character.
        assert PLACEHOLDER.sub("@@", clean) in (form, form.replace(":-@@", ":@@"))
        assert Redactor().text(clean) == clean
        assert json.loads(Redactor().text(json.dumps({"output": text}))) == {"output": clean}


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_stays(text):
    assert Redactor().text(text) == text


@pytest.mark.parametrize("declaration", ['let password: &str = "@@";', 'char password[] = "@@";'])
def test_a_declared_password_goes_even_if_it_is_a_word(declaration):
    assert PLACEHOLDER.sub("@@", Redactor().text(declaration.replace("@@", "swordfish"))) == declaration
