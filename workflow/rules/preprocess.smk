rule preprocess:
    """Tokenise the data into the cache, as a CPU job."""
    input:
        ancient(controller.after("fetch")),
    output:
        controller.marker("preprocess"),
    log:
        controller.log("preprocess"),
    conda:
        "../../envs/environment.yaml"
    resources:
        **controller.resources("preprocess"),
    params:
        command=controller.command("preprocess"),
    shell:
        "{params.command} >{log:q} 2>&1"
