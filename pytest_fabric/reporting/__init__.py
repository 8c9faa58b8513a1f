"""JSON, JUnit, HTML and CSV reports, diffs and signatures."""
