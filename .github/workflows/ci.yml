# This passes actionlint, and has not been run on GitHub.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  debian:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/run

  bundled-toolchain:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: macos-14, python: "3.12"}
          - {os: ubuntu-24.04-arm, python: "3.13"}
          - {os: ubuntu-latest, python: "3.10"}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make test demo
