import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.environments.bash.session import find_command, find_patch
from rollmill.prompts.replies import parse_reply

README = "cat > README.md <<'EOF'\n```python\nprint(1)\n```\nEOF"


@pytest.mark.parametrize(
    ("reply", "command"),
    [
        ("Look.\n```bash\nls\n```", "ls"),
        ("Look: ```bash\nls\n```", "ls"),
        ("Look.\r\n```Bash \r\nls\r\npwd\r\n```\r\n", "ls\npwd"),
        ("```sh\nls```", "ls"),
        ("```bash\nls\n``` That lists them.", "ls"),
        ("Run ```bash ls -l``` now.", "ls -l"),
        ("~~~bash\nls\n~~~", "ls"),
        ("1. Look:\n   ```bash\n   if true; then\n     ls\n   fi\n   ```", "if true; then\n  ls\nfi"),
        ("```python\nprint(1)\n```\nSo:\n```bash\nls\n```", "ls"),
        ("```python\nprint(1)\n``` so: ```bash\nls\n```", "ls"),
        ("```\nsome output\n```\n```bash\nls\n```", "ls"),
        ("```python\nfence = '```bash'\n```\n```bash\nls\n```", "ls"),
        ("```python\nprint(1)\n```bash\nls\n```", "ls"),
        ("```markdown\n```bash\nrm x\n```\n```\n```bash\nls\n```", "ls"),
        ("````markdown\n```bash\nrm x\n```\n````\n```bash\nls\n```", "ls"),
        ("I must use a ```bash block, so:\n```bash\nls\n```", "ls"),
        ("```bash\nls\n```\nThen:\n```bash\nsubmit\n```", "ls"),
        (f"```bash\n{README}\n```", README),
        ("```bash\necho '```'\necho $((1 << shift))\n```", "echo '```'\necho $((1 << shift))"),
        ("<think>\n```bash\nrm x\n```\n</think>\n```bash\nls\n```", "ls"),
        ("```bash\nrm x\n```\nNo.</think>\n```bash\nls\n```", "ls"),
        ("```bash\ngrep '</think>' log\n```", "grep '</think>' log"),
        ("```bash\ncat > a <<EOF\n<think>\nEOF\n```", "cat > a <<EOF\n<think>\nEOF"),
        ("<think>\n```bash\nrm x\n```", None),
        ("```bash\nrm -r /tmp/half", None),
        ("```bash\n\n```", None),
        ("```python\nprint(1)\n```", None),
        ("I am not sure.", None),
    ],
)
def test_the_command_is_the_first_closed_shell_block(reply, command):
    assert find_command(parse_reply(reply).content) == command


def test_a_patch_is_fenced_or_bare():
    patch = "--- a/x\n+++ b/x\n@@ -1,2 +1,2 @@\n-a\n+b\n ```\n+```\n"
    assert find_patch(f"Here.\n````diff\n{patch}````") == find_patch(patch) == patch
    assert find_patch("No idea.") is None


PIECES = ["```", "`", "~~~", "bash", "python", "\n", "\r\n", " ", "<<EOF", "EOF", "<think>", "</think>", "ls"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=40).map("".join))
def test_a_command_is_made_of_the_replys_own_text(reply):
    command = find_command(reply)
    assert command is None or (command and all(line in reply for line in command.split("\n")))


@given(st.text(st.characters(exclude_characters="`~<")), st.sampled_from(["python", "diff", "text", ""]))
def test_no_earlier_block_hides_the_command(body, language):
    assert find_command(f"```{language}\n{body}\n```\n```bash\nls\n```") == "ls"


@pytest.mark.parametrize("unit", ["`", " ", "~", "```bash\n", "```bash ", "<<EOF\n", "``` ", "a"])
def test_a_long_degenerate_reply_is_read(unit):
    assert find_command(f"```python\nx\n```\n```{unit * 100_000}`x") in (None, "```bash")
