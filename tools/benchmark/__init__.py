"""Measures the product on real code from Debian. Run: python -m tools.benchmark --help"""
