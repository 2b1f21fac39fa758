package buildfiles

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/internal/disk/advice"
)

func parse(makefile string) *Rules {
	return ParseMakefile(makefile, func(name string) string {
		return map[string]string{"rules.mk": "include rules.mk\nx: y\n\tcp y x\n"}[name]
	})
}

func exists(name string) bool {
	return slices.Contains([]string{"a.c", "a.in", "src/b.c", "src/b.in", "grammar.y"}, name)
}

func TestAMakefileSaysWhatPartAFileHas(t *testing.T) {
	for want, cases := range map[advice.Part][][2]string{
		advice.Remade: {
			{"x", "x: y\n\tcat y > x\n"},
			{"x", "x: ; cat y > $@\nx: y\n"},
			{"x", "-include rules.mk $(DEPS:.o=.d)\n"},
			{"out/x", "DIR ?= out\nDIR ?= other\nX := ${DIR}/x # note\n$(X): \\\n y | $(DIR)\n\tcp y $(X)\n"},
			{"x.txt", "N = w\nN += x\n$(addsuffix .txt,$(N)) &: y\n\ttouch $@\n"},
			{"x.txt", "$(foreach n,w x,$n.txt):: y\nifdef Q\n\ttouch $@\nendif\n"},
			{"src/b.txt", "%.txt: %.in\n\tcp $< $@\n"},
			{"src/b.txt", ".in.txt:\n\tcp $< $@\n"},
			{"out/b.o", "O = $(patsubst src/%.c,out/%.o,$(wildcard src/*.c))\n$(O): out/%.o: src/%.c\n\tcc -o $@ $<\n"},
			{"a", ""},
			{"a.o", "a.o: CFLAGS = -g\n"},
			{"grammar.o", ""},
		},
		advice.Generated: {
			{"x", "x:\n\tcurl -o $@ example.com\n"},
			{"x", "x: | y\n\ttouch $@\n"},
			{"x", "x: y\n\tnpm install\n"},
			{"x", "x: y\n\tcmp -s y $@ || cp y $@\n"},
			{"x", "x: y\n\tcp -n y $@\n"},
			{"x", "x: y\n\t$(MAKE) -C sub $@\n"},
			{".env", ".env: .env.example\n\tcp $< $@\n"},
		},
		advice.Input: {
			{".config", "x: .config\n\ttouch $@\n"},
			{"d/new.in", "x: $(wildcard d/*.in)\n\ttouch $@\n"},
			{"vendor.o", "x: vendor.o\n\tcc -o $@ $^\n"},
		},
		advice.NoPart: {
			{"notes.txt", "%.txt: %.in\n\tcp $< $@\n"},
			{"test", ".PHONY: test\ntest: a\n\t./$@\n"},
			{"a.c", "%: force\n\ttouch $@\n"},
			{"x", "x: y\n"},
			{"x", "define RULE\nx: y\n\ttouch $@\nendef\n"},
			{"y", "x: y\n\ttouch $@\n$(shell ls): z\n\ttouch $@\n"},
		},
	} {
		for _, c := range cases {
			require.Equal(t, want, parse(c[1]).PartOf(c[0], exists), "%s in %q", c[0], c[1])
		}
	}
}

func TestAMakefileThatIsNotUnderstoodIsIncomplete(t *testing.T) {
	for _, makefile := range []string{
		"$(shell ls): y\n", "$(eval $(RULE))\n", "all:\n\tmake -C sub\n", "include $(wildcard *.mk)\n", "VPATH = src\n",
		"%.txt: ../%.in\n", "X = $(X)$(X)\n$(X): y\n", "X := x\n" + strings.Repeat("X := $(X) $(X)\n", 100),
	} {
		require.True(t, parse(makefile).Incomplete, makefile)
	}
	require.False(t, parse("V != date\nx: $(shell ls)\n\techo $(V) > $@\n-include $(wildcard *.d)\n").Incomplete)
}

func TestANinjaFileNamesItsOutputs(t *testing.T) {
	rules := ParseNinja("dir = out\nbuild $dir/x | $\n  ${dir}/y: cat a\n  dir = other\nbuild a: phony\n")
	for name, want := range map[string]advice.Part{"out/x": advice.Generated, "out/y": advice.Generated, "a": 0} {
		require.Equal(t, want, rules.PartOf(name, exists), name)
	}
}

func FuzzBuildFiles(f *testing.F) {
	for _, seed := range []string{builtInRules, "$(", "a: b: c; $", "$(subst ,x,$(foreach", "\tx\n.PHONY:\n:\n\t\n"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		require.LessOrEqual(t, parse(text).PartOf("a.o", exists), advice.Remade)
		require.NotEqual(t, advice.Remade, ParseNinja(text).PartOf("a.o", exists))
	})
}
