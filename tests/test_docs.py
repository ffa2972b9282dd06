"""The README and docs/. A `python` block is an example, and a `py` block has signatures."""

import re
import runpy

import pytest
import torch

from tests import ROOT

PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def each_page(language=None):
    def marks(page):
        runs_triton = language == "python" and "import triton" in page.read_text()
        return [pytest.mark.triton] if runs_triton else []

    pages = [page for page in PAGES if language is None or blocks(page, language)]
    named = [pytest.param(p, id=str(p.relative_to(ROOT)), marks=marks(p)) for p in pages]
    return pytest.mark.parametrize("page", named)


def run_examples(page, folder):
    """As one script, since each may use the one before. Triton reads its functions from a file."""
    script = folder / "examples.py"
    script.write_text("\n".join(blocks(page, "python")))
    torch.manual_seed(0)
    return runpy.run_path(str(script))


def save_small_llama(folder):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    transformers.BertTokenizer({"[UNK]": 0}).save_pretrained(folder)


@each_page("python")
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if any(HUB_MODEL in block for block in blocks(page, "python")):
        save_small_llama(HUB_MODEL)  # a folder of that name comes before the hub
    run_examples(page, tmp_path)


def test_the_formats_errors_are_those_that_the_example_finds(tmp_path):
    page = ROOT / "docs/formats.md"
    error = run_examples(page, tmp_path)["error"]
    rows = re.findall(r'^\| `"(\w+)"` \| [\d.]+ \| ([\d.]+)% \| ([\d.]+)% \|$', prose(page), re.M)
    assert len(rows) == 8
    for format, *stated in rows:
        found = [100 * error(format, outlier) for outlier in (1, 1000)]
        assert found == pytest.approx(list(map(float, stated)), abs=0.051), format


@each_page("py")
def test_the_signatures_are_the_public_ones(page):
    public = (ROOT / "tests/public.txt").read_text().replace("'", '"').splitlines()
    for block in blocks(page, "py"):
        for line in re.sub(r"\n +", " ", block).splitlines():
            signature = re.split(r" -> |  # ", line)[0]
            assert signature in public or f"qgemm.training.{signature}" in public


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page()
def test_links_and_paths_lead_somewhere(page):
    text, broken = prose(page), []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    paths = re.findall(r"`((?:benchmarks|csrc|examples|python|tests)/[\w./]+)`", text)
    assert broken + [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\]\((docs/[\w-]+\.md)", prose(ROOT / "README.md")))
    assert linked == {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}
