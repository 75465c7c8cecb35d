"""The page's Markdown renderer, called in headless Chromium."""

import pytest

from tests.services.gateway.scripted import ScriptedWorker, gateway_for
from tests.services.page.test_page import MARKUP, visit


@pytest.fixture(scope="module")
def page(browser, model):
    with gateway_for(model, [ScriptedWorker()]) as gateway:
        visit(browser, gateway)
        yield browser


def query(page, text, expression):
    return page.execute_script(
        f"const root = html('div', {{}}, renderMarkdown(arguments[0])); return {expression}", text
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# A\nb\nc\n\nd\n---", "<h3>A</h3><p>b\nc</p><p>d</p><hr>"),
        ("*a* **b** ***c***", "<p><em>a</em> <strong>b</strong> <em><strong>c</strong></em></p>"),
        ("**a *b* c** ~~d~~", "<p><strong>a <em>b</em> c</strong> <del>d</del></p>"),
        (r"a_b_c 2*3*4 x * y \*z\* **open `open", "<p>a_b_c 2*3*4 x * y *z* **open `open</p>"),
        ("`*a*` ``b`c``", "<p><code>*a*</code> <code>b`c</code></p>"),
        (
            "3. a\n  - b\n\n4. c",
            '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>',
        ),
        ("> a\n> > b", "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>"),
        (
            "| a | b |\n|---|--:|\n| c\\|d | *e* |",
            '<div class="scroll"><table><thead><tr><th>a</th><th class="number">b</th></tr></thead>'
            '<tbody><tr><td>c|d</td><td class="number"><em>e</em></td></tr></tbody></table></div>',
        ),
    ],
)
def test_markdown_becomes_elements(page, text, expected):
    assert query(page, text, "root.innerHTML") == expected


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("```py\nif a:\n\n    # *b*\n```\nc", "if a:\n\n    # *b*"),
        ("```py\n# a", "# a"),
        ("```py\na\n``", "a"),
        ("````\n```\na\n```\n````", "```\na\n```"),
        ("1. Run:\n   ```\n   a\n     b\n   ```", "a\n  b"),
    ],
)
def test_code_keeps_its_lines_whether_or_not_its_fence_is_closed(page, text, code):
    assert query(page, text, "[...root.querySelectorAll('pre')].map(node => node.textContent)") == [code]


def test_only_web_addresses_become_links_and_each_shows_where_it_goes(page):
    text = (
        f"{MARKUP} [a](javascript:alert(1)) [b](data:text/html,x) [c](/status) [d](https://a.test@b.test) "
        "[https://bank.test](http://other.test/x_(y)) ![e](https://image.test/e.png) https://bare.test/a_b."
    )
    links = ["http://other.test/x_(y)", "https://image.test/e.png", "https://bare.test/a_b"]
    found = query(page, text, "[...root.querySelectorAll('a')].map(node => [node.href, node.textContent])")
    assert [href for href, _ in found] == [shown for _, shown in found]
    assert [href for href, _ in found] == ["https://bank.test/", *links]
    assert set(query(page, text, "[...root.querySelectorAll('*')].map(node => node.localName)")) == {"p", "a"}
    assert query(page, text, "root.textContent").startswith(f"{MARKUP} [a](javascript:alert(1))")


def test_an_answer_that_grows_by_characters_equals_one_rendered_at_once(page):
    script = """
        const [text, grown] = [arguments[0], html("div", {})];
        return [...text].every((_, end) => {
          const render = () => renderMarkdown(text.slice(0, end + 1));
          patchChildren(grown, render());
          return grown.isEqualNode(html("div", {}, render()));
        });
    """
    text = "# A\n**b** [c](http://d.test) `e`\n\n1. f\n   - g\n\n|h|i|\n|-|-:|\n|j|k|\n```py\nl\n```\n> m"
    assert page.execute_script(script, text)


@pytest.mark.parametrize(
    "unit",
    ["*a ", "*a _a ", "a* ", "[", "[a](", "`a``", "> ", "- ", "- a\n", "|", "|a\n|-\n", " ", "http://."],
)
def test_pathological_text_gives_a_tree_of_bounded_size_and_depth(page, unit):
    script = """
        const depth = (node) =>
          1 + [...node.children].reduce((most, child) => Math.max(most, depth(child)), 0);
        return [99_000, 1_000_000].map((length) => {
          const text = arguments[0].repeat(length / arguments[0].length) + "end";
          const root = html("div", {}, renderMarkdown(text));
          return [root.querySelectorAll("*").length, depth(root), root.textContent.endsWith("end")];
        });
    """
    for num_elements, depth, is_complete in page.execute_script(script, unit):
        assert num_elements <= 100_000
        assert depth < 64
        assert is_complete
