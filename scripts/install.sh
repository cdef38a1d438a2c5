# shellcheck shell=sh
# What scripts/pgbin and scripts/tool share. Installers write to standard
# error, because standard output carries the answer.

# Root's servers run as nobody, who cannot read root's home.
if [ "$(id -u)" = 0 ]; then
	prefix=/usr/local/lib/lockstep
else
	prefix=$HOME/.local/share/lockstep
fi
umask 022

have() { command -v "$1" >/dev/null 2>&1; }

announce() {
	echo "+ $*" >&2
	"$@" >&2
}

as_root() {
	if [ "$(id -u)" = 0 ]; then
		announce "$@"
	else
		have sudo && announce sudo "$@"
	fi
}

# Each installer fails if its package manager is absent or lacks the package.

# with_conda FOLDER PACKAGE... installs into a folder of its own under the prefix.
with_conda() {
	into=$prefix/$1
	shift
	for conda in micromamba mamba conda; do
		if have $conda; then
			mkdir -p "$prefix" &&
				announce $conda create --yes --quiet --prefix "$into" --override-channels --channel conda-forge "$@"
			return
		fi
	done
	return 1
}

with_brew() { have brew && announce brew install "$@"; }

with_apt() {
	have apt-get && as_root apt-get update -qq &&
		as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"
}

with_dnf() { have dnf && as_root dnf install --assumeyes --quiet "$@"; }

# python_with FOLDER MODULES REQUIREMENT... prints the path of a Python that can import the modules.
python_with() {
	folder=$1 modules=$2 environment=$prefix/$1 python=$prefix/$1/bin/python
	shift 2
	works() { [ -x "$python" ] && "$python" -c "import $modules" 2>/dev/null; }
	# Debian ships Python without the venv module's installer.
	create_environment() {
		mkdir -p "$prefix" && {
			announce python3 -m venv --clear "$environment" ||
				{ rm -rf "$environment" && with_conda "$folder" pip; } ||
				{ with_apt python3-venv && announce python3 -m venv --clear "$environment"; }
		}
	}
	if ! works && ! { create_environment && announce "$python" -m pip install --quiet "$@" && works; }; then
		echo "Could not install $* into $environment. Install Python 3.11 or later with its venv module and try again." >&2
		return 1
	fi
	echo "$python"
}
