# make install, make uninstall and make packages. The Makefile sets TARGET.
PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
DIST ?= dist
install uninstall: export PREFIX := $(PREFIX)
install uninstall: export LIBDIR := $(LIBDIR)
install uninstall: export DESTDIR := $(DESTDIR)

BUILT = BUILD="$(TARGET)/release"

.PHONY: install uninstall packages

# Under sudo, cargo is seldom on the PATH, and a build would leave root's files in the tree.
install: $(if $(SUDO_USER),,all)
	@$(BUILT) packaging/install.sh install

uninstall:
	@$(BUILT) packaging/install.sh uninstall

packages: all
	@tests/need dpkg-dev rpm binutils
	@$(BUILT) packaging/build.sh "$(DIST)"
