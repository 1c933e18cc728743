name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95
      # The lab installs etcd, Kubernetes, helm and Prometheus with it.
      - uses: mamba-org/setup-micromamba@v2
      # Tests run in a network namespace, which this release allows only to root.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  package:
    if: github.event_name == 'push'
    strategy:
      matrix:
        # The tarball and the Debian package need a glibc as new as these machines', so they are old.
        runner: [ubuntu-22.04, ubuntu-22.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95
      - run: sudo apt-get update && sudo apt-get install --yes bash-static
      - name: Build the packages
        run: |
          SOURCE_DATE_EPOCH=$(git log -1 --format=%ct) \
            cargo xtask package --image "ghcr.io/${GITHUB_REPOSITORY,,}"
      - name: Start the images
        run: |
          for archive in dist/*.oci.tar; do
            image=$(docker load --input "$archive" | sed -n 's/^Loaded image: //p')
            docker run --rm --network none --entrypoint kubemoor "$image" --version
          done
      - uses: actions/upload-artifact@v4
        with:
          name: packages-${{ matrix.runner }}
          path: dist/

  publish:
    if: github.ref_type == 'tag'
    needs: [test, package]
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
      packages: write
      # cosign signs with this workflow's identity, so there is no key to keep.
      id-token: write
    defaults:
      run:
        # A login shell has the programs that micromamba installs.
        shell: bash -leo pipefail {0}
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: release
          create-args: --channel conda-forge cargo-deny=0.19 cosign=3.0 crane=0.21 kubernetes-helm=4
      - run: cargo deny check advisories
      # Each architecture brings the same chart, so the two are fetched one after the other.
      - uses: actions/download-artifact@v4
        with:
          name: packages-ubuntu-22.04-arm
          path: dist
      - uses: actions/download-artifact@v4
        with:
          name: packages-ubuntu-22.04
          path: dist
      - name: Sign in to the registry
        run: |
          crane auth login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
      - run: .ci/publish "ghcr.io/${GITHUB_REPOSITORY,,}" "${GITHUB_REF_NAME#v}" dist
      - name: Publish the files
        run: |
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag \
            --notes "Read CHANGELOG.md before you upgrade. docs/reference/packages.md says how to verify these files."
