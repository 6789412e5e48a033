"""What goes to the pod is what git would commit, less credentials."""

import os
import random
import shutil
from pathlib import Path

import pytest

from podguard.job import selection
from podguard_entrypoint.errors import UsageError
from tests.support import git, write
from tests.support.plans import dry_run
from tests.support.rentals import run_job

KEY = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\n" + "A" * 70
PATTERNS = (
    *("[z-a]", "data\\", "[z-a].txt", "[a-c].txt", "[!a].txt", "[", "a[", "!", "/", "\\#notes"),
    *("*.txt", "!a.txt", "data/", "/data", "**/b.txt", "data/**", "z ", "#notes", "***", "d?ta"),
    *("\\[z-a\\]", "[[]", "[z&&b]", "[z||b]", "[[:digit:]].txt", "[![:alpha:]].txt"),
)
FILES = ("z", "a.txt", "z.txt", "#notes", "[", "data/b.txt", "data/z", "src/data/a.txt", "[z-a]")
FILES += ("7.txt", "é ü/a b.txt", ".cache/a.txt", "src/:z", "outputs/plot.png", "src/*")


def selected(*includes, root="."):
    return set(selection.select(Path(root).resolve(), includes).files)


def test_results_that_arrive_while_the_project_is_read_stay_too(cloud, monkeypatch):
    def after_another_run(*arguments):
        write({"outputs/1a2b3c4d/model.pt": "", "../state/runs/1a2b3c4d/debug.log": ""})
        return list_project(*arguments)

    cloud(), write({"job.py": ""})
    list_project = selection.list_project
    monkeypatch.setattr(selection, "list_project", after_another_run)
    assert dry_run("job.py").left_out == ["outputs/1a2b3c4d"]


def test_ignore_files_rule_their_folders_and_secrets_stay_at_home():
    write(
        {
            ".git/HEAD": "",
            ".gitignore": "\ufeff*.log\r\ndata/\r\n",
            ".podguardignore": "!keep.log\nnotes",
            "sub/.gitignore": "!also.log\n/local",
            **dict.fromkeys(
                ["a.py", "a.log", "keep.log", "notes", "data/x", "sub/also.log", "sub/b.log"], ""
            ),
            **dict.fromkeys(
                ["sub/local", "local", ".env", "sub/.env.prod", ".env.example", "v/pyvenv.cfg"], ""
            ),
            "deploy/server": KEY,
        }
    )
    always = {".gitignore", ".podguardignore", "sub/.gitignore", ".env.example"}
    assert selected() - always == {"a.py", "keep.log", "sub/also.log", "local"}
    assert selected("data", ".env", "deploy") - selected() == {"data/x", ".env"}
    assert selected(root="sub") == {".gitignore", "also.log"}


def test_an_upload_beyond_the_limit_is_refused():
    with open("huge", "wb") as file:
        file.truncate(selection.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="5 GB"):
        selected()


def test_a_home_folder_is_never_uploaded_whole():
    write({"job.py": "", "diary": ""}, Path.home())
    assert selected(str(Path.home() / "job.py"), root=Path.home()) == {"job.py"}


@pytest.mark.parametrize("seed", range(3 * len(PATTERNS)))
def test_the_upload_is_what_git_lists(seed):
    draw = random.Random(seed)

    def rules(most):
        return "\n".join(draw.sample(PATTERNS, draw.randint(0, most)))

    write(dict.fromkeys(FILES, "") | {"src/.gitignore": rules(1)})
    write({".gitignore": f"{PATTERNS[seed % len(PATTERNS)]}\n{rules(2)}"})
    write({".config/git/ignore": rules(1)}, Path.home())
    git("init")
    write({".git/info/exclude": rules(1)})
    committed = draw.sample(FILES, seed % 4)
    git("--literal-pathspecs", "add", "--force", "--", ".gitignore", *committed)
    for name in committed[2:]:
        os.unlink(name)
    listed = git("ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    chosen = selection.select(Path.cwd(), ())
    assert set(chosen.statuses) == set(filter(os.path.isfile, listed))
    for name in filter(os.path.isfile, set(FILES) - set(listed)):
        assert any(Path(name).is_relative_to(top) for top in chosen.left_out), "it is named"


def test_submodules_and_inner_checkouts_go_by_their_own_rules():
    write({"../lib/kept.log": "", "../lib/.gitignore": "*.log", "../lib/docs/a": ""})
    for step in ("init", "add --force .", "commit -m first"):
        git("-C", "../lib", *step.split())
    git("init")
    git("-c", "protocol.file.allow=always", "submodule", "add", os.path.abspath("../lib"), "lib")
    git("clone", "../lib", "clone")
    write({"lib/new.py": "", "lib/new.log": "", ".podguardignore": "docs/\n.git*"})
    assert selected() == {".podguardignore", "lib/kept.log", "lib/new.py", "clone/kept.log"}


def test_podguardignore_also_hides_what_is_committed():
    write({"a.py": "", "big/a": "", "src/big": "", "src/b.md": "", "b.md": ""})
    write({".podguardignore": "big/\r\n.podguardignore".encode("utf-16")})
    write({"src/.podguardignore": "*.md"})
    git("init"), git("add", ".")
    assert selected() == {"a.py", "src/big", "b.md"}


def test_podguardignore_holds_for_an_inner_checkout_and_where_git_ignores_it():
    write({"private/a.csv": "", ".podguardignore": "private/", ".gitignore": ".*"})
    write({"d/.podguardignore": "*.csv", "d/a.csv": "", "d/a.py": ""})
    git("init"), git("-C", "private", "init")
    assert selected() == {"d/a.py"}


def test_a_folder_that_the_checkout_ignores_is_a_project_of_its_own():
    write({".gitignore": "scratch/", "scratch/a.py": "", "scratch/b": ""})
    write({"scratch/.podguardignore": "b\n.podguardignore"})
    git("init")
    assert selected(root="scratch") == {"a.py"}


def test_without_git_the_ignore_files_still_count(monkeypatch):
    write({".gitignore": "*.log\ndata/", ".podguardignore": "!sub/a.log", "data/a": ""})
    write({"a.log": "", "sub/a.log": ""})
    with_git = selected()
    monkeypatch.setenv("PATH", "")
    assert (selected(), "sub/a.log" in with_git, len(with_git)) == (with_git, True, 3)


@pytest.mark.timeout(60)
def test_a_pattern_that_makes_regular_expressions_hang_does_not():
    write({".gitignore": "*a*a*a*a*a*a*a*a*a*a*b", "a" * 200: ""})
    shutil.copy(".gitignore", ".podguardignore")
    assert "a" * 200 in selected()


def test_an_empty_folder_goes_along():
    Path("logs/today").mkdir(parents=True)
    assert selected() == {"logs/today"}


LOOKALIKES = (
    *("kaggle.json", "secrets.yaml", ".streamlit/secrets.toml", ".docker/config.json", ".npmrc"),
    *(".pgpass", ".env-prod", ".env~", "conf/client_secret.json", "hf_token.txt", "API_KEY"),
)
HARMLESS = ("tokenizer.json", "tokens.txt", "token/__init__.py", "secrets.py", ".env.example")
HARMLESS += ("special_tokens_map.json", "secret_garden.txt", "environment.py")


def test_an_untracked_file_that_looks_like_a_credential_stays_and_is_named(cloud):
    cloud()
    login = '{"registry": {"auth": "%s"}}' % ("a1" * 16)
    write(dict.fromkeys((*LOOKALIKES, *HARMLESS), "") | {"logins.json": login})
    write({"run.json": '{"new_token": "my-concept-style-v2-2024"}'})
    assert selected() == {*HARMLESS, "run.json"}
    text = dry_run("--", "true").text
    assert [n for n in (*LOOKALIKES, "logins.json") if n.partition("/")[0] not in text] == []


def test_what_is_committed_goes_along_unless_it_is_sure_to_be_a_credential():
    write({"secrets.yaml": "a: b", ".env.test": "A=1", "ca.pem": "", ".env": "", ".aws/config": ""})
    write({"tls/a.pem": KEY, "app/.env.production": f"OPENAI_API_KEY=sk-{'a1' * 20}"})
    git("init"), git("add", ".")
    assert selected() == {"secrets.yaml", ".env.test", "ca.pem"}


@pytest.mark.parametrize("target", ["../home/.aws/config", "../other/.env", ".env", "../key"])
@pytest.mark.parametrize("is_committed", [False, True])
def test_a_link_is_judged_by_what_it_leads_to(target, is_committed):
    write({target: KEY if target == "../key" else "", "../shelf/a.csv": ""})
    Path("aws.ini").symlink_to(target)
    Path("a.csv").symlink_to("../shelf/a.csv")
    if is_committed:
        git("init"), git("add", "aws.ini")
    chosen = selection.select(Path.cwd(), ())
    assert ({*chosen.files, *chosen.links}, chosen.left_out["aws.ini"]) == ({"a.csv"}, "secret")


def test_a_link_that_leads_out_is_warned_of_unless_it_is_included():
    write({"../shelf/a.csv": ""})
    Path("data").symlink_to("../shelf")
    assert "The link data leads out" in selection.select(Path.cwd(), ()).warnings[0]
    assert selection.select(Path.cwd(), ("data",)).warnings == []


def test_a_link_that_leads_nowhere_is_no_match_for_include():
    write({"data/a.csv": ""})
    Path("data/b.csv").symlink_to("missing")
    assert "data/a.csv" in selection.select(Path.cwd(), ("data/*",)).stamps
    with pytest.raises(UsageError, match="no such file"):
        selection.select(Path.cwd(), ("data/b.csv",))


def test_results_of_a_run_from_another_machine_stay_unless_they_are_committed():
    write({f"outputs/{run}/{name}": "" for run in "ab" for name in ("model", ".podguard/report")})
    git("init"), git("add", "outputs/a")
    chosen = selection.select(Path.cwd(), (), {Path("outputs"): selection.Stays.RESULTS})
    assert sorted(chosen.files) == ["outputs/a/.podguard/report", "outputs/a/model"]


@pytest.mark.slow
@pytest.mark.parametrize("is_a_checkout", [True, False])
def test_only_the_results_of_runs_stay_and_git_would_not_commit_them(cloud, is_a_checkout):
    cloud()
    write({"outputs/20261231/own.csv": ""})
    if is_a_checkout:
        git("init")
    first = run_job("open('model.pt', 'w')")
    second = run_job("import os; print(*os.listdir('outputs'))")
    assert (second.stdout, first.report["id"] in second.stderr) == ("20261231\n", True)
    if is_a_checkout:
        git("add", ".")
        assert git("ls-files").split() == ["job.py", "outputs/20261231/own.csv"]
