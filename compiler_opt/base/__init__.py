"""What every other package uses: files, settings, records and progress. It knows no compiler.

Start at `files.py` and `settings.py`. `results.py` and `views.py` are the JSON that commands write.
"""
