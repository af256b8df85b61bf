# packaging/build.sh defines ferroce_version, and staged: the tree that `make install` made.
# The paths are Fedora's and RHEL's, spelled out because the build host's macros may differ.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global __provides_exclude libferroce

Name:       ferroce
Version:    %{ferroce_version}
Release:    1
Summary:    Soft-RoCE and SoftiWARP provider for libibverbs, with a set-up tool
License:    MIT OR Apache-2.0
Requires:   libibverbs >= 34
Recommends: kmod librdmacm
Suggests:   virtme-ng

%description
ferroce serves the kernel's software RDMA devices, rxe and siw, to unmodified
verbs programs. The stock providers remain as the fallback. The ferroce command
makes devices that come back after a reboot, and finds what is wrong with a
set-up. Where the kernel has no RDMA, it runs programs on a device in user
space. It also answers to the name rxe_cfg.

%install
mkdir -p %{buildroot}
cp -a %{staged}/. %{buildroot}

%posttrans
/usr/bin/ferroce enable --by-package || :
if [ -d /run/systemd/system ]; then systemctl daemon-reload || :; fi

%triggerin -- libibverbs
# That package owns rxe.driver, and may have brought one that lacks our line.
/usr/bin/ferroce enable --by-package || :

%preun
if [ "$1" = 0 ]; then /usr/bin/ferroce disable --by-package || :; fi

%postun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then systemctl daemon-reload || :; fi

%files
%license /usr/share/licenses/ferroce
%doc /usr/share/doc/ferroce
/usr/bin/ferroce
/usr/bin/rxe_cfg
/usr/lib64/libibverbs/libferroce*.so
/usr/lib/systemd/system/ferroce*.service
/usr/lib/systemd/system/multi-user.target.wants/ferroce.service
/usr/lib/udev/rules.d/90-ferroce.rules
/usr/share/man/man1/*.1.gz
/usr/share/bash-completion/completions/ferroce
/usr/share/fish/vendor_completions.d/ferroce.fish
/usr/share/zsh/site-functions/_ferroce
