from nodewise.workflow.submit.controller import Controller

controller = Controller.of(workflow, config)


include: "workflow/rules/fetch.smk"
include: "workflow/rules/preprocess.smk"
include: "workflow/rules/convert.smk"
include: "workflow/rules/train.smk"
include: "workflow/rules/tasks.smk"
include: "workflow/rules/sweep.smk"
include: "workflow/rules/scale.smk"
include: "workflow/rules/doctor.smk"


rule all:
    default_target: True
    input:
        controller.everything(),


onstart:
    controller.start()


onsuccess:
    controller.succeed()


onerror:
    controller.fail(log)
