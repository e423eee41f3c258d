import limpet


def test_the_version_is_shown(command):
    assert command("--version") == (0, f"limpet {limpet.__version__}\n", "")
