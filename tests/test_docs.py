"""The README and docs/. A `python` block is an example, and a `py` block has signatures."""

import functools
import re
import runpy
from unittest import mock

import pytest
import torch

import qgemm
from qgemm import training
from qgemm._backends import dispatch
from qgemm._core.epilogue import ACTIVATIONS
from qgemm._core.formats import FORMATS, SCHEMES
from tests import ROOT
from tests.conftest import HAS_TRITON

README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md"]
PAGES += sorted(ROOT.glob("docs/*.md"))
SOURCE_SUFFIXES = (".py", ".h", ".cpp", ".cu", ".cuh")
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
    assert {row[0] for row in rows} == set(FORMATS)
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
    linked = set(re.findall(r"\]\((docs/[\w-]+\.md)", prose(README)))
    assert linked == {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}


def test_the_source_names_only_pages_that_exist():
    files = (path for top in ("python", "csrc", "tests") for path in (ROOT / top).rglob("*"))
    texts = (path.read_text() for path in files if path.suffix in SOURCE_SUFFIXES)
    named = {page for text in texts for page in re.findall(r"docs/[\w-]+\.md", text)}
    assert named and {page for page in named if not (ROOT / page).exists()} == set()


def table(page, corner):
    """For the name that starts each row of the table, its cells by their headings."""
    (text,) = re.findall(rf"^\| {re.escape(corner)} \|.*\n(?:\|.*\n)+", prose(page), re.M)
    heads, _, *rows = (re.split(r" *\| *", line)[1:-1] for line in text.splitlines())
    return {name.strip('`"'): dict(zip(heads[1:], cells, strict=True)) for name, *cells in rows}


def test_the_table_of_activations_is_the_registry():
    rows = table(ROOT / "docs/epilogues.md", "`activation`")
    stated = {name: [cell == "yes" for cell in row.values()][1:] for name, row in rows.items()}
    assert stated == {name: [each.dense, each.gated] for name, each in ACTIVATIONS.items()}


MATRIX = table(README, "format")
LAYERS = "as weights in `qgemm.nn`"


def call_of(op, name, device):
    """The op on operands of the format `name`, with sizes that every kernel takes."""
    x = torch.randn(16, 256, dtype=torch.bfloat16, device=device)
    stack = torch.randn(2, 512, 256, dtype=torch.bfloat16, device=device)
    if op == "training":
        recipe = training.Recipe(name.removesuffix("_e4m3"))

        def forward():
            with training.autocast(recipe):
                training.Linear(256, 512, dtype=x.dtype, device=device)(x)

        return forward
    block = FORMATS[name].blocks[-1] if FORMATS[name].blocks else None
    with qgemm.backend("reference"):
        a = qgemm.quantize(x, name)
        w, w13, w2 = (
            qgemm.quantize(t, name, block=block) for t in (stack[0], stack, stack[:, :256])
        )
    ids = torch.zeros(16, 1, dtype=torch.int32, device=device)
    offsets = torch.tensor([5, 16], dtype=torch.int32, device=device)
    grouped = (a.data, w13.data.mT, a.scales, w13.scales.mT)
    if not MATRIX[name]["`scaled_mm`"]:
        grouped = x, w13.t()
    experts = qgemm.prepack(w13), qgemm.prepack(w2), None, None
    return {
        "quantize": lambda: qgemm.quantize(x, name),
        "scaled_mm": lambda: qgemm.scaled_mm(a.data, w.data.t(), a.scales, w.scales.t()),
        "linear": lambda: qgemm.linear(x, qgemm.prepack(w)),
        "matmul": lambda: qgemm.matmul(x, w.t()),
        "grouped_mm": lambda: qgemm.grouped_mm(*grouped, offsets=offsets),
        "fused_moe": lambda: qgemm.fused_moe(x, *experts, ids + 1.0, ids),
    }[op]


def test_the_matrix_has_each_format_and_each_scheme():
    stated = {name: set(re.findall(r"\w+", row[LAYERS])) for name, row in MATRIX.items()}
    schemes = SCHEMES.values()
    assert stated == {name: {s.name for s in schemes if s.weight.name == name} for name in FORMATS}
    assert set(table(ROOT / "docs/models.md", "`format` | scheme")) == set(SCHEMES)


def backends_of(call):
    """Triton is asked whether it supports each problem, but compiles and launches nothing."""
    kernels = dispatch.named("triton").KERNELS if HAS_TRITON else {}
    idle = {kind: kernel._replace(run=lambda problem: None) for kind, kernel in kernels.items()}
    with mock.patch.dict(kernels, idle):
        return {each.backend for each in qgemm.explain(call).calls}


@pytest.mark.parametrize("name", MATRIX)
def test_the_matrix_says_what_runs_where(backend, name):
    letter = {"hopper": "H", "triton": "T", "reference": "C"}[backend.name]
    for heading, cell in MATRIX[name].items():
        if heading == LAYERS:
            continue
        if cell:
            served = backends_of(call_of(heading.strip("`"), name, backend.device))
            assert (backend.name in served) == (letter in cell), heading
        else:
            with pytest.raises(ValueError):
                backends_of(call_of(heading.strip("`"), name, backend.device))


@pytest.mark.parametrize("name", SCHEMES)
def test_every_backend_serves_every_scheme(backend, name):
    layer = qgemm.nn.Linear(256, 512, format=name, device=backend.device, dtype=torch.bfloat16)
    x = torch.ones(16, 256, dtype=torch.bfloat16, device=backend.device)
    assert backends_of(functools.partial(layer, x)) == {backend.name}
