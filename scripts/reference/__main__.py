from scripts.reference import pages

for path, text in pages():
    path.write_text(text, encoding="utf-8")
