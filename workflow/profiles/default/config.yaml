# Applies to every run, on top of --profile.
cores: all
# Locks are nodewise's own: Snakemake's would make one experiment wait for another.
nolock: true
# A rule's output is a marker that is named by content and written last. So it is never
# incomplete, and neither an upgrade nor a change of layout is a reason to rerun.
ignore-incomplete: true
rerun-triggers: mtime
drop-metadata: true
scheduler: greedy
