"""An export masks secrets, leaves ordinary code alone, and shows the lines that it cites.

Every secret here is made up, and is put together when the tests run. No address is ever contacted.
"""

import ast
import base64
import hashlib
import html
import json
import re
import shlex
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.inputtransformer2 import TransformerManager

from ipytriage import explain, views
from ipytriage.report import Frame, Report, Thread
from ipytriage.views.redact import redact

from ..support.limits import ROOT
from ..support.processes import run_program
from .reports import cell_frame, filled_with, segfault

pytestmark = pytest.mark.quick

FORMATS = [".md", ".html", ".json"]


def made_up(seed, length=40):
    return re.sub(r"\W", "", base64.b64encode(hashlib.sha512(str(seed).encode()).digest()).decode())[:length]


HEX = hashlib.sha1(b"made up").hexdigest()
# «P» stands for a password that a person chose, «W» for a plain word, «R» for a generated key and «H» for a hexadecimal one.
VALUES = {"«P»": "otter" + "42x", "«W»": "marma" + "lade", "«R»": made_up(0, 24), "«H»": HEX}
SECRETS = r'''
url = "https://«R»@git.example/team/repo.git"
url = "https://«P»@git.example/team/repo.git"
url = "https://«H»:x-oauth-basic@git.example/repo"
url = "postgresql://me:«W»@db.example:5432/runs"
url = "postgresql://me@corp.example:a@«P»@db.example/runs"
url = "redis://:«P»@cache.example"
url = "mongodb+srv://me:«P»/a#b@db.example"
url = "me:«P»@tcp(db.example:3306)/runs"
url = "jdbc:oracle:thin:me/«P»@//db.example"
url = "https://files.example/a.bin?v=2&token=«W»&x=1"
url = "https://files.example/a.bin?sv=2022&sig=«R»%3D"
url = "https://files.example/a.bin?X-Amz-Signature=«H»"
url = "https://maps.example/a?key=«P»"
url = "https://hooks.chat.example/services/T01/B02/«R»"
url = "https://chat.example/api/webhooks/1234567/«R»"
url = "https://team.example/webhookb2/«H»@1/IncomingWebhook/2"
WEBHOOK_URL = "https://alerts.example/in/«R»"
url = "https://chat.example/bot123456789:AA«R»«R»/send"
get(url, auth=("me", "«W»"))
get(url, auth=(user, "«W»"), timeout=3)
get(url, auth=HTTPBasicAuth("me", "«W»"))
Client(basic_auth=["me", "«W»"])
smtp.login("me@corp.example", "«W»")
login("«R»")
wandb.login(key="«H»")
k = "«H»"¶wandb.login(key=k)
p = "«W»"¶url = f"mysql://me:{p}@db.example"
tunnel.set_auth_token("«R»")
get(url, headers={"Authorization": "Bearer «W»"})
get(url, headers={"Authorization": "Token «H»", "Accept": "text/plain"})
get(url, headers={"X-Api-Key": "«W»"})
get(url, headers={"Cookie": "theme=dark; sid=«P»"})
get(url, cookies={"sid": "«R»"})
DB_PASS = "«W»"
DB_PASS="a «W» b"
PGPASSWORD = 'it\'s «W»'
PASSWORD_PROD = "«W»"
clientSecret = "«W»"
password: str = "«W»"
password = SecretStr("«W»")
password = """«W»"""
secret = (¶    "«P»"¶    "«R»"¶)
user, password = "me", "«W»"
password, host = "«W»", "db"
connect(host="db", passwd=b"«W»", port=1)
connect(password=90817263)
load(name, token="«P»")
load(name, use_auth_token="«W»")
login(token="«W»")
MY_SERVICE_TOKEN = "«W»"
DB_PASS = "$«W»"
FTP("files.example", "me", "«W»")
dsn = "Driver={SQL};PWD={a;«W»};UID=me"
config = {"password":¶    "«W»"}
openai.api_key = "«W»"
api_keys = ["«R»", "«H»"]
SERVICE_KEY = "«R»"
config = {"user": "me", "pass": "«W»"}
config["db"]["password"] = "«W»"
os.environ["KAGGLE_KEY"] = "«H»"
os.environ.setdefault("HF_TOKEN", "«W»")
os.getenv("DB_PASSWORD", "«W»")
os.getenv("DB_PASSWORD") or "«W»"
spark.conf.set("fs.s3a.secret.key", "«W»")
parser.add_argument("--password", type=str, default="«W»")
assert password == "«W»"
body = "{\"password\": \"«W»\"}"
body = '{"refresh_token":"«W»"}'
body = "<password>«W»</password>"
config = """¶db:¶  password: «W»¶  port: 1¶"""
config = """¶password: correct «W» staple  # Mine.¶"""
config = """¶password: |¶  «W»¶"""
config = "user: me\npassword: «W»\n"
config = """¶- name: DB_PASSWORD¶  value: «W»¶"""
config = """¶[default]¶aws_secret_access_key = «R»/«P»¶"""
dsn = "host=db user=me password=«W» port=1"
dsn = "Server=db;Uid=me;Pwd=«P»;Encrypt=yes"
dsn = "AccountName=me;AccountKey=«R»+/==;EndpointSuffix=example"
sql = "CREATE USER me IDENTIFIED BY '«W»'"
sql = "ALTER USER me WITH PASSWORD '«W»'"
netrc = "machine api.example login me password «W»"
x = 1  # The password is «P»
run(["tool", "--password", "«W»"])
run(["wandb", "login", "«H»"])
os.system("wandb login «H»")
name = "hf_«R»"
name = "«R»«R»"
%env DB_PASSWORD «W»
%env DB_PASSWORD=a «W»
%set_env API_TOKEN «W»
!wandb login «H»
!wandb login --relogin «H»
!huggingface-cli login --token «P»
!docker login -u me -p «W» registry.example
!echo «W» | docker login -u me --password-stdin
!mysql -u me -p«W» runs
!sshpass -p '«W»' ssh me@host.example
!redis-cli -h cache -a «W» ping
!curl -u me:«W» https://files.example
!curl -H "Authorization: Bearer «W»" https://files.example
!curl -H 'PRIVATE-TOKEN: «W»' https://files.example
!aws configure set aws_secret_access_key «W»
!ngrok config add-authtoken «R»
!DB_PASS=«W» python train.py --api-key=«P»
!python train.py db.password=«W»
%%bash¶export DB_PASS=«W»¶python train.py
%%writefile .env¶DB_PASS=«W»¶DEBUG=1
%%writefile config.yaml¶token: «P»
%%isolate --env DB_PASS=«W»¶x = 1
'''
ORDINARY = r'''
trainer = Trainer(tokenizer=tokenizer, max_tokens=512, num_tokens=100000, tokenizer_name="bert-base-uncased")
tokenizer.add_special_tokens({"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "[UNK]"})
load(pad_token="<pad>", eos_token="<|endoftext|>", mask_token="extra_id_0", pad_token_id=50256)
token = "hello"
token = tokens[0]
token, n_pass = "Ġtransformer", 10000
next_token = logits.argmax(-1)
token: int = 50256
log(key="loss", monitor_key="val_top5_accuracy", sort_key="length")
key = "model.layers.0.self_attn.q_proj.weight"
key = jax.random.PRNGKey(42)
key, value = "train", "validation"
sorted(rows, key=len)
attention(query=q, key=k1, value=v, key_padding_mask=mask)
connect(password=os.environ["DB_PASSWORD"], token=os.getenv("HF_TOKEN"))
connect(password=given, api_key=args.api_key, secret=None, use_auth_token=True)
password = getpass("Password: ") + suffix("abc")
token = userdata.get("HF_TOKEN")
secret = client.get_secret("production-db")
def connect(password: str, token: str | None = None): ...
get(url, auth=(user, password), headers={"Authorization": f"Bearer {token}"})
headers = {"Authorization": "Bearer " + token}
url = f"postgresql://{user}:{password}@{host}/db?token={token}"
def connect(password: str) -> str:¶    """Connect.¶¶    password: The one to use.¶    secret: Shared with others.¶    """
class Auth:¶    """Signs requests."""
x = 1  # First pass: count rows, identified by name.
print("password:", password, "token: %s" % token)
columns = ["password", "email", "token", "label"]
password_file, token_path = "/run/secrets/db", "~/.cache/token"
api_key = "<your key>"
forward_pass = "fused"
load("org/model", revision="«H»")
checksum = "«H»«H»"
cache_key = "«H»"
url = "https://git.example/torch/blob/«H»/torch/utils/hooks.py"
url = "git+https://git.example/team/repo.git@«H»"
url = "ssh://git@git.example:22/team/repo.git"
url = "http://localhost:8888/files/me@corp.example"
symbol = "_ZN2at6native12_GLOBAL__N_14axpyIfEEvlPKT_"
name = "Wav2Vec2ForSequenceClassificationWithHead"
name = "hf_hub_download_with_retries_v2"
path = "checkpoints/ResNet50/ImageNet1K/finalWeights"
!python train.py --max-tokens 512 --tokenizer gpt2 --key loss --token $HF_TOKEN
!wandb login $WANDB_API_KEY
!mkdir -p runs && docker run -u 1000:1000 -p 8888:8888 image
%env TOKENIZERS_PARALLELISM=false
'''
ORDINARY_OUTPUT = [
    "c10::impl::ExcludeDispatchKeyGuard::ExcludeDispatchKeyGuard(c10::DispatchKey::Autograd)",
    "at::native::auth::Token::Key(at::Tensor const&)",
    f"libtorch_cpu.so, build id {HEX}",
    'FATAL: password authentication failed for user "me"',
    "Invalid password: please try again",
    "SyntaxError: unexpected token: 'newline'",
    'Missing key: "encoder.layer.11.output.dense.weight"',
    "    connect(password=given, token=self.token)",
    '    password = input("Password: ") + suffix("abc")',
    "PASS: test_model",
    "PWD=/srv/project",
]


def cases(table):
    return [line.replace("¶", "\n") for line in table.strip().split("\n")]


def filled(template):
    return re.sub("«.»", lambda mark: VALUES[mark[0]], template)


def parses(cell):
    return bool(ast.parse(TransformerManager().transform_cell(cell)))


def exported(report, path):
    return views.export_and_describe(report, path), path.read_text()


@pytest.mark.parametrize("template", cases(SECRETS))
def test_a_secret_in_a_cell_is_masked_and_the_cell_still_parses(template):
    cell = filled(template)
    masked, number = redact(Report(cell=cell))
    assert [value for value in [*VALUES.values(), "90817263"] if value in masked.cell] == [], masked.cell
    assert number >= 1 and parses(masked.cell) and masked.cell.count("\n") == cell.count("\n")
    assert redact(masked) == (masked, 0)


@pytest.mark.parametrize(
    "template",
    [
        "password: «W»",
        "login failed with password=«W» for me",
        "Config(user='me', password='«W»')",
        "{'Authorization': 'Basic «R»='}",
        "> Authorization: Bearer «W»",
        "Set-Cookie: theme=dark; sid=«P»; Path=/",
        "403 for url: https://files.example/a?access_token=«W»",
        "Max retries exceeded with url: /a?api_key=«W» (Caused by a timeout)",
        '    get(url, auth=("me", "«W»"))',
        "+ export DB_PASS=«W»",
        "Command '['wandb', 'login', '«H»']' returned non-zero exit status 1.",
        "\x1b[33mpassword\x1b[0m=\x1b[35m«W»\x1b[0m",
    ],
)
def test_a_secret_in_the_output_is_masked(template):
    masked, number = redact(Report(output=(filled(template),)))
    assert number == 1 and [value for value in VALUES.values() if value in masked.output[0]] == []


@pytest.mark.parametrize("template", cases(ORDINARY))
def test_ordinary_code_is_left_alone(template):
    report = Report(cell=filled(template))
    assert redact(report) == (report, 0)


@pytest.mark.parametrize("line", ORDINARY_OUTPUT)
def test_ordinary_output_is_left_alone(line):
    assert redact(Report(output=(line,)))[0].output == (line,)


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_field_is_masked_and_the_secrets_are_counted(tmp_path, suffix, monkeypatch):
    in_cell, in_option, in_command, in_variable, in_process, in_local = (f"word{n}x" for n in range(6))
    monkeypatch.setenv("SOME_API_TOKEN", in_process)
    monkeypatch.setenv("UNSEEN_API_TOKEN", made_up(1))
    report = filled_with(f"{in_cell} {in_option} {in_command} {in_variable} {in_process} {in_local}")
    report = replace(
        report,
        cell=f"password = '{in_cell}'",
        options=("--env", f"DB_PASS=two, {in_option}", "--env", f"DB_PASS={in_option}"),
        command=("train.py", "--password", in_command, "--epochs", "3"),
        environment={"variables": {"NCCL_PROXY": f"http://me:{in_variable}@proxy.example"}},
        threads=(*report.threads, Thread(frames=(cell_frame(locals={"secret": repr(in_local)}),))),
    )
    message, text = exported(report, tmp_path / f"r{suffix}")
    assert not re.search(r"word\dx|two,", text) and "--epochs" in text
    assert "Masked 7 secrets." in message and "7 secrets masked" in text


def test_the_message_says_when_nothing_was_masked(tmp_path):
    message, text = exported(segfault(), tmp_path / "r.md")
    assert "No secrets were recognised" in message and "masked" not in text
    assert "Nothing was masked" in views.export_and_describe(segfault(), tmp_path / "p.md", private=True)


@pytest.mark.parametrize("form", ['key = """{}"""', 'key = {{"private_key": {!r}}}', "joined"])
def test_a_private_key_is_one_secret_and_keeps_its_lines(form):
    body = [made_up(n, 64) for n in range(4)] + [made_up(5, 6) + "=="]
    lines = [f"-----{mark} RSA PRIVATE " + "KEY-----" for mark in ("BEGIN", "END")]
    lines[1:1] = body
    joined = "key = (\n" + "".join(f'    "{line}\\n"\n' for line in lines) + ")"
    cell = joined if form == "joined" else form.format("\n".join(lines))
    torn = Thread(frames=(Frame("python", context=tuple(lines[3:])),))
    masked, number = redact(Report(cell=cell, output=(body[1],), threads=(torn,)))
    assert [line for line in body if line in masked.to_json()] == []
    assert number == 1 and parses(masked.cell) and masked.cell.count("\n") == cell.count("\n")
    assert body[2] not in redact(Report(threads=(torn,)))[0].to_json()


def test_a_secret_is_masked_when_encoded_or_cut_short():
    secret = "a/b@" + made_up(2, 20)
    output = ("GET /" + secret.replace("/", "%2F").replace("@", "%40"), f"got '{secret[:15]}'…")
    masked, number = redact(Report(cell=f"password = {secret!r}", output=output))
    assert (masked.output, number) == (("GET /REDACTED", "got 'REDACTED'…"), 1)


def test_a_password_that_is_one_of_the_reports_own_words_does_not_damage_it(tmp_path):
    _, text = exported(segfault(cell="password = 'native'\nsecret = 'crashed'"), tmp_path / "r.json")
    assert explain(text).outcome == "crashed" and explain(text).culprit.frames[0].kind == "native"


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.text(st.characters(min_codepoint=32, max_codepoint=126), max_size=8),
    st.sampled_from(["DB_PASS = {}", "f(password={}, x='y')", "d = {{'api_key': {}}}", "f(auth=('me', {}))"]),
    st.lists(st.sampled_from(cases(ORDINARY)), max_size=3),
)
def test_any_password_goes_and_the_code_around_it_stays(extra, form, others):
    secret = VALUES["«P»"] + extra + "z"
    around = [filled(line) for line in others]
    masked, _ = redact(Report(cell="\n".join([*around, form.format(repr(secret)), *around]), message=secret))
    assert VALUES["«P»"] not in masked.to_json() and parses(masked.cell)
    expected = [form.format(f"{quote}REDACTED{quote}") for quote in "'\""]
    assert masked.cell in ["\n".join([*around, line, *around]) for line in expected]


def test_long_lines_do_not_take_quadratic_time():
    """A search that went over the line again from each place would meet the program's time limit."""
    program = """
from ipytriage.report import Report
from ipytriage.views.redact import redact

for unit in ["a", " ", "key=", "password: ", "://a:", "'", '\\\\"', "login -", "auth=(", "sk-", "a.", "/hook/"]:
    line = unit * (200_000 // len(unit))
    redact(Report(cell=f"secret = 'aaaab'\\n{line}", output=(line,)))
"""
    assert run_program(sys.executable, "-c", program, folder=ROOT, timeout=120).returncode == 0


def test_after_minimize_each_format_has_the_line_that_it_cites(kernel):
    secret = VALUES["«W»"]
    lines = [
        "%%isolate --timeout 60",
        "",
        "import ctypes",
        f"DB_PASS = '{secret}'",
        *(f"unused{n} = {n}" for n in range(3)),
        "ctypes.string_at(8)",
    ]
    kernel.run("\n".join(lines))
    kernel.ok("%triage minimize --yes")
    texts = {}
    for suffix in FORMATS:
        done = kernel.ok(f"%triage export {shlex.quote(f'r{suffix}')}")
        assert "Masked 1 secret." in done.stdout + done.added_text
        texts[suffix] = (kernel.folder / f"r{suffix}").read_text()
        assert secret not in texts[suffix]
    lines[3] = "DB_PASS = 'REDACTED'"

    whole, minimal = re.findall(r"ell\n\n```python\n(.*?)\n```", texts[".md"], re.DOTALL)
    assert "line 8 of this cell" in texts[".md"] and whole.split("\n") == lines
    assert "string_at" in minimal and "unused" not in minimal

    rows = texts[".html"].rpartition(">Cell<")[2].split('class="ipt-gutter"')[1:]
    shown = [html.unescape(re.sub(r"<[^>]*>?", "", f"<{row}")).strip() for row in rows]
    assert shown == [f"{number}{line}" for number, line in enumerate(lines, 1)]

    saved = json.loads(texts[".json"])
    line = explain(texts[".json"]).user_frame.line
    assert (line + saved["cell_offset"], saved["cell"].split("\n")[line - 1]) == (8, lines[7])
