"""The agent in a pod: it checks the pod, runs the job, and serves its output and results.

Its files lie in `.podguard` on the pod's volume, which outlives a restart of the container:

    RUN/job/               the project, and the job's working directory
    RUN/baseline.json      the files as they were before the job started
    RUN/finished.json      present once the job has ended by itself
    RUN/.podguard/         which files are the project's and the inputs; the checkpoint's last rest
    RUN/attempt-N/         the agent itself, its clocks and state, and the job's output
    RUN/attempt-N/rescued/ results from the container's own disk, copied here before a stop
    caches/                on a network volume, what --cache names
    content/               on a network volume, the files that were uploaded, by their digest

RUN is a run's id on a network volume, and otherwise `run`.
"""
