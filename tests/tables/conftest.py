import pytest

TABLES = {
    "transitions": """state,action,next_state,probability
good,run,good,0.7
good,run,worn,0.3
good,mend,good,1
worn,run,worn,0.6
worn,run,broken,0.4
worn,mend,good,1
broken,run,broken,1
broken,mend,good,1
""",
    "features": """state,action,output,repair
good,run,1,0
good,mend,0,1
worn,run,0.5,0
worn,mend,0,1
broken,run,0,0
broken,mend,0,1.5
""",
    "steps": """episode,step,state,action
a,0,good,run
a,1,worn,run
a,2,broken,mend
a,3,good,run
a,4,good,mend
b,0,worn,mend
b,1,good,run
b,2,worn,run
b,3,worn,run
c,0,broken,run
c,1,broken,mend
c,2,good,mend
c,3,good,run
c,4,good,run
""",
}


class Workshop:
    """Three small tables on disk, which a test may edit before it runs `ulterior fit`."""

    def __init__(self, folder, cli):
        self.folder, self.cli = folder, cli
        for name, text in TABLES.items():
            self.write(name, text)

    def path(self, name):
        return self.folder / f"{name}.csv"

    def text(self, name):
        return self.path(name).read_text()

    def write(self, name, text):
        self.path(name).write_bytes(text.encode())
        return self.path(name)

    def edit(self, name, old, new):
        assert old in self.text(name)
        self.write(name, self.text(name).replace(old, new))

    def fit(self, *options, counted=False):
        tables = [] if counted else ["--transitions", self.path("transitions")]
        timing = [] if "--horizon" in options else ["--discount", 0.9]
        tables += ["--features", self.path("features")]
        return self.cli("fit", self.path("steps"), *tables, *timing, *options, "--json")

    def weights(self, *options, **more):
        return pytest.approx(self.fit(*options, **more).json["weights"], abs=1e-8)

    def error(self, *options, **more):
        result = self.fit(*options, **more)
        message = result.err.splitlines()[-1]
        assert (result.code, result.out) == (1, "")
        assert message.startswith("ulterior: ")
        return message


@pytest.fixture
def shop(tmp_path, cli):
    return Workshop(tmp_path, cli)
