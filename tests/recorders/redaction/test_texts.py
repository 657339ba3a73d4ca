"""What is found in one text, what is left alone, and what a placeholder gives away."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.recorders.redaction.fakes import ADDRESS, API_KEY, KEY_BODY, OPAQUE, PASSWORD, PRIVATE_KEY
from tracegym import InputError, TracegymWarning
from tracegym.recorders.redaction import Redactor
from tracegym.recorders.redaction.placeholders import PLACEHOLDER

PASSWORD_PLACES = [
    "password=@@",
    "export DB_PASSWORD='@@'",
    "PGPASSWORD=@@ psql -h db",
    "db:\n  password: @@\n  port: 5432",
    'config {"user": "ada", "password": "@@"} was read',
    r'sent "{\"password\": \"@@\"}" today',
    "{'passwd': '@@'}",
    '{"command": "login", "password": "@@',
    'connect(user="ada", password="@@")',
    "connect(password=@@).",
    'password: str = "@@"',
    'os.environ["DB_PASS"] = "@@"',
    "- **Password:** @@",
    "Server=db;Uid=sa;Pwd=@@;Database=x",
    "postgres://ada:@@@db.example.org:5432/shop",
    "redis://:@@@cache",
    "https://example.org/login?user=ada&password=@@&next=home",
    "<password>@@</password>",
    "tool --password @@ --verbose",
    "tool --db-password=@@",
    "mysql -u root -p@@ shop",
    "sshpass -p '@@' ssh host",
    "docker login -u ada -p @@",
    "curl -s -u ada:@@ https://example.org",
    "smbclient //files/share -U ada%@@",
    "tool corp/ada:@@@192.0.2.7",
    "echo '@@' | sudo -S ls",
    "openssl enc -d -pass pass:@@",
    "CREATE USER ada IDENTIFIED BY '@@';",
    "The password is @@.",
    "Log in with password @@, please",
    "client_secret: @@",
    "secret: password: @@",
    "DBPASS=@@ PASSWORD_MIN_LENGTH=8",
    "PASSWORD_ADMIN=@@",
    'psk="@@"',
    "define('DB_PASSWORD', '@@');",
    '<add key="password" value="@@" />',
    "- name: DB_PASSWORD\n  value: @@",
    "password: |\n  @@\nport: 1",
    "ENV DB_PASSWORD @@",
    "requirepass @@",
    "The credentials are ada:@@",
    "net user ada @@ /add",
    "xfreerdp /u:ada /p:@@ /v:host",
    "tool corp/ada:@@@dc01",
    "next=login%3Fpassword%3D@@%26a%3Db",
    "&quot;password&quot;:&quot;@@&quot;",
    "\x1b[32mpassword\x1b[0m: \x1b[1m@@\x1b[0m",
    '["mysql", "-u", "ada", "-p@@"]',
    '["sshpass", "-p", "@@", "ssh"]',
    '{"passwords": ["@@"]}',
    "data:text/plain;base64," + "A" * 300 + " password=@@",
]
TOKEN_PLACES = [
    "Authorization: Bearer @@",
    "curl -H 'Authorization: Basic @@' host",
    "X-Api-Key: @@",
    "PHPSESSID=@@",
    "aws_secret_access_key = @@",
    "https://example.org/?access_token=@@",
    "https://example.org/maps?key=@@&z=3",
    "https://@@@git.example.org/shop.git",
    "use the bearer @@ here",
    "STRIPE_KEY=@@",
    "API_TOKEN_2=@@",
    "aws configure set aws_secret_access_key @@",
    '[["Authorization", "Basic @@"]]',
]
SHAPES = [
    API_KEY,
    "AK" + "IA" + "Q3EGRT7M" * 2,
    "gh" + "p_" + "a1B2" * 9,
    "github" + "_pat_" + "a1B2" * 9,
    "xo" + "xb-" + "1234567890-abcDEF",
    "AI" + "za" + "Sy0aB" * 7,
    "h" + "f_" + "aBcD" * 9,
    "sk" + "_live_" + "a1B2" * 6,
    "ey" + "JhbGciOiJIUzI1NiJ9." + "eyJzdWIiOiIxIn0." + "c2lnbmF0dXJl",
    "$" + "6$" + "saltsalt$" + "aB3/" * 10,
    PRIVATE_KEY,
    ADDRESS,
    "o'neil+shop" + "@" + "mail.example.co.uk",
    "jürgen" + "@" + "bücher.example",
]


def shape(text):
    return PLACEHOLDER.sub("@@", text)


@pytest.mark.parametrize(
    ("place", "secret"),
    [(each, PASSWORD) for each in PASSWORD_PLACES]
    + [(each, OPAQUE) for each in TOKEN_PLACES]
    + [("Cookie: @@\nHost: shop", f"sid={OPAQUE}; theme=dark")]
    + [(place, each) for each in SHAPES for place in ("saw @@.", r"line\n@@\nline", "联系@@谢谢")],
)
def test_only_the_secret_goes(place, secret):
    clean = Redactor().text(place.replace("@@", secret, 1))
    assert shape(clean) == place
    assert Redactor().text(clean) == clean


@pytest.mark.parametrize(
    "secret", ["p&ss;w0rd!", "a(b)c[1]9", "pa$$w0rd", "ab", "swordfish", "pässwörd1", "$up3r"]
)
def test_a_password_goes_whole_whatever_is_in_it(secret):
    assert shape(Redactor().text(f"PASSWORD={secret} next")) == "PASSWORD=@@ next"


@pytest.mark.parametrize(
    "place", ["password%3D@@", "password\x1b[0m: \x1b[1m@@\x1b[0m", r"pw=@@ and\n@@", '["mysql", "-p@@"]']
)
def test_a_password_that_is_a_word_goes_after_an_escape(place):
    assert shape(Redactor().text(place.replace("@@", "swordfish"))) == place


def test_a_private_key_that_was_cut_off_goes():
    assert KEY_BODY not in Redactor().text(PRIVATE_KEY[:-40] + "\n(cut)")


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=4096, prompt_tokens: 123456789",
        "password = os.environ['DB_PASSWORD']",
        "password = getpass()",
        'secret = input("Password: ")',
        "if password == expected:",
        "def login(user: str, password: str) -> None:",
        "connect(password=password, token=self.token)",
        "PASSWORD=${DB_PASSWORD} TOKEN=$GITHUB_TOKEN api_key=<your-key>",
        "password: ********",
        "Password:\nLogin failed",
        "cat: /etc/passwd: Permission denied",
        "PWD=/home/ada",
        "Failed password for root from 192.0.2.7 port 22",
        "The password is incorrect.",
        "git clone git@example.org:shop/app.git",
        "root@host:~# npm i left-pad@1.3.0 logo@2x.png",
        "https://example.org:8080/a@b",
        "mkdir -p build; ssh -p 2222 host; mysql -p shop; docker run --user 1000:1000 app",
        "docker login --password-stdin example.org",
        "bypass=enabled compass: north",
        "--- PASS: TestLogin (0.00s)",
        "PASS: test_parse_header\nPASS: 12",
        "First pass: read it all",
        "/etc/passwd:root:x:0:0:root:/root:/bin/bash",
        "Password: Sorry, try again.",
        "--password TEXT  The password",
        "WHERE password = :pw OR password=$1",
        "SSH_KEY=id_ed25519 TOKEN_MODEL=gpt-4o-mini",
        "token, value = pairings",
        "see credentials.py:12abc",
        '["password", "email2"]',
        'fetch(url, {"credentials": "same-origin"})',
        "task-0123456789abcdef0123456789 disk-usage-of-every-mounted-volume",
        "flag{secret_token_42}",
        '{"eos_token": "<|im_end|>", "password": null, "has_password": true,   "price": 1.50}',
    ],
)
def test_what_only_looks_like_a_secret_stays(text):
    assert Redactor().text(text) == text


@pytest.mark.parametrize(
    "value",
    [
        {"password": "@@"},
        {"env": [{"name": "DB_PASSWORD", "value": "@@"}]},
        {"argv": ["tool", "--password", "@@", "next"]},
        {"properties": {"password": {"type": "string", "description": "For the shop.", "default": "@@"}}},
        {"body": json.dumps({"newPassword": "@@"})},
        {"headers": {"Authorization": "Bearer @@"}},
        {"first": "try @@ now", "then": {"password": "@@"}},
    ],
)
@pytest.mark.parametrize("secret", [PASSWORD, 'two "quoted" wörds\\'])
def test_json_stays_json(value, secret):
    def filled(part):
        if isinstance(part, dict):
            return {key: filled(each) for key, each in part.items()}
        if isinstance(part, list):
            return [filled(each) for each in part]
        return json.dumps(filled(json.loads(part))) if part[0] == "{" else part.replace("@@", secret)

    assert json.loads(shape(Redactor().text(json.dumps(filled(value))))) == value


def test_json_hides_nothing_in_numbers_escapes_keys_or_repeated_keys():
    redactor = Redactor([r"\b4\d{15}\b"])
    text = '{"password": 482913, "card": 4%s, "%s": 1}' % ("1" * 15, ADDRESS.replace("@", "\\u0040"))  # noqa: UP031
    assert json.loads(shape(redactor.text(text))) == {"password": "@@", "card": "@@", "@@": 1}
    assert shape(redactor.text(f'{{"to": "{ADDRESS}", "to": ""}}')) == '{"to": "@@", "to": ""}'


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.sampled_from([*PASSWORD_PLACES, *SHAPES, *"\"'\\\n {}"]), max_size=5).map("".join))
def test_arguments_are_valid_json_whatever_they_hold(text):
    assert list(json.loads(Redactor().text(json.dumps({"command": text})))) == ["command"]


def test_a_secret_found_once_goes_where_it_is_bare_or_encoded():
    redactor, secret = Redactor(), PASSWORD + "/!"
    first = redactor.text(f"I typed {secret} and then password={secret}")
    assert shape(first) == "I typed @@ and then password=@@"
    later = redactor.text(f"x{secret}x, ?q={PASSWORD}%2F%21")
    assert shape(later) == "x@@x, ?q=@@"
    assert len(set(PLACEHOLDER.findall(first + later))) == 1


def test_a_password_that_is_a_word_goes_only_as_a_word_and_only_nearby():
    redactor = Redactor()
    assert (
        shape(redactor.text("password=admin, so try admin as administrator"))
        == "password=@@, so try @@ as administrator"
    )
    assert redactor.text("ask the admin") == "ask the admin"


def test_many_secrets_are_each_replaced_where_they_are_bare():
    secrets = [f"{number:04}-Zq{number}" for number in range(1000)]
    clean = Redactor().text("".join(f"{each}\npassword={each}\n" for each in secrets))
    found = PLACEHOLDER.findall(clean)
    assert (found[::2] == found[1::2], len(set(found)), "Zq" in clean) == (True, 1000, False)


def test_an_address_is_one_person_in_any_case_or_encoding():
    spellings = f"{ADDRESS} {ADDRESS.upper()} {ADDRESS.replace('@', '%40')} x{ADDRESS}"
    one, upper, encoded, other = Redactor().text(spellings).split()
    assert one == upper == encoded != other


def test_processes_agree_on_a_placeholder_and_nobody_else_can_compute_it(monkeypatch):
    text = "password=letmein"
    program = f"from tracegym.recorders.redaction import Redactor; print(Redactor().text({text!r}))"
    theirs = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert Redactor().text(text) == theirs.stdout.strip()
    assert Path("config/tracegym/redaction.key").stat().st_mode & 0o077 == 0
    monkeypatch.setenv("XDG_CONFIG_HOME", str(Path("another user").absolute()))
    elsewhere = Redactor().text(text)
    monkeypatch.setenv("TRACEGYM_REDACTION_KEY", OPAQUE)
    assert len({theirs.stdout.strip(), elsewhere, Redactor().text(text)}) == 3


def test_a_key_that_cannot_be_kept_is_a_warning_and_a_short_one_is_refused(monkeypatch):
    Path("config").write_text("a file, where a folder should be")
    with pytest.warns(TracegymWarning, match="another process will name them differently"):
        assert shape(Redactor().text(ADDRESS)) == "@@"
    monkeypatch.setitem(os.environ, "TRACEGYM_REDACTION_KEY", "short")
    with pytest.raises(InputError, match="TRACEGYM_REDACTION_KEY has under 16"):
        Redactor()


def test_a_users_pattern_takes_its_match_or_its_group_and_spares_placeholders():
    redactor = Redactor([r"badge (?P<secret>\d+)", "[0-9a-f]{12}", "(?m)^note:.*"])
    clean = redactor.text(f"badge 48151623 of {ADDRESS}; 48151623")
    assert re.fullmatch(r"badge (\[CUSTOM_\w+\]) of \[EMAIL_\w+\]; \1", clean)
    assert redactor.text(clean) == clean
    assert "mole" not in redactor.text(f"note: {Redactor().text(ADDRESS)} is the mole")


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["("], r"'\(', is not a regular"),
        (["x*"], "matches empty"),
        ("abc", "not a list"),
        ([3], "not a list"),
    ],
)
def test_a_bad_pattern_is_named(patterns, message):
    with pytest.raises(InputError, match=message):
        Redactor(patterns)


@pytest.mark.heavy
@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    "unit",
    [
        "a",
        "a.",
        "a@",
        "-",
        "o'",
        "eyJ",
        "eyJaaaaaaaa-",
        "sk-",
        "://a:",
        "token=$(",
        'pass="\\',
        "$1$",
        "[",
        "password ",
        "key=",
        "a_key a ",
        "key for ",
        "password,\n",
        "login(a,",
        " -u ",
        "/a",
    ],
)
def test_a_large_repetitive_text_ends(unit):
    """A pattern that rescanned would take 10^10 steps here."""
    text = "@ " + unit * (200_000 // len(unit)) + " -----BEGIN " + f"PRIVATE KEY-----\n{ADDRESS}"
    assert ADDRESS not in Redactor().text(text)
