# docs/contributing/releasing.md lists the variables and secrets that this needs.
name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
env:
  IMAGE: ${{ vars.IMAGE }}
  TAG: ${{ github.ref_name }}
jobs:
  ci:
    uses: ./.github/workflows/ci.yaml

  image:
    needs: ci
    strategy:
      matrix:
        include:
          # Compiling under emulation would take hours, so each architecture has its own runner.
          - {architecture: amd64, runner: ubuntu-24.04}
          - {architecture: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    env:
      SUFFIX: ${{ matrix.architecture }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the version
        run: grep --line-regexp --fixed-strings "version = \"${TAG#v}\"" Cargo.toml
      - run: make image IMG="${IMAGE:?}:${TAG#v}-$SUFFIX"
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ secrets.REGISTRY_USERNAME }}
          password: ${{ secrets.REGISTRY_PASSWORD }}
      - run: docker push "$IMAGE:${TAG#v}-$SUFFIX"

  release:
    needs: image
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup update stable
      - run: make dist
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY }}
          username: ${{ secrets.REGISTRY_USERNAME }}
          password: ${{ secrets.REGISTRY_PASSWORD }}
      - run: docker buildx imagetools create --tag "$IMAGE:${TAG#v}" "$IMAGE:${TAG#v}-"{amd64,arm64}
      - run: gh release create "$TAG" --draft --verify-tag --notes-file CHANGELOG.md target/dist/*
        env:
          GH_TOKEN: ${{ github.token }}
