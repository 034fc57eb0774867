"""Publishing of the job summary and the pull request comment from a GitHub Actions job."""

import itertools
import json
import os
from pathlib import Path

import httpx2

from evalkit._utils.text import compute_digest
from evalkit.reporting import markdown
from evalkit.reporting.summary import Summary

_COMMENTS_PER_PAGE = 100
_REQUEST_TIMEOUT_S = 20
_HINTS_BY_STATUS_CODE = {
    401: "Check GITHUB_TOKEN.",
    403: "The job needs `pull-requests: write`, which a fork's pull request never has.",
}


def publish_summaries(summaries: list[Summary]) -> list[str]:
    """Write the job summary, and create or update this job's pull request comment.

    Returns:
        An error message for each step that failed. No exception is raised.
    """
    if "GITHUB_STEP_SUMMARY" not in os.environ and "GITHUB_EVENT_PATH" not in os.environ:
        return ["Nothing was posted: this is not a GitHub Actions job."]
    error_messages = []
    for name, publish in (("job summary", _write_job_summary), ("comment", _post_comment)):
        try:
            error_message = publish(markdown.render(summaries))
        except Exception as error:
            error_message = format_publish_error(error, _HINTS_BY_STATUS_CODE)
        if error_message:
            error_messages.append(f"The {name} was not posted: {error_message}")
    return error_messages


def format_publish_error(error: Exception, hints_by_status_code: dict[int, str]) -> str:
    """Describe an error by its HTTP status code and a hint, its OS error text, or its type.

    The error's own message is never used, because it can contain a token or a secret URL.
    """
    if isinstance(error, httpx2.HTTPStatusError):
        status_code = error.response.status_code
        hint = hints_by_status_code.get(status_code, "")
        return f"the server answered {status_code}. {hint}".strip()
    return f"{getattr(error, 'strerror', None) or type(error).__name__}."


def get_workflow_run_url() -> str | None:
    """Return the URL of the current workflow run, or None outside GitHub Actions."""
    server_url = os.getenv("GITHUB_SERVER_URL")
    repository = os.getenv("GITHUB_REPOSITORY")
    run_id = os.getenv("GITHUB_RUN_ID")
    if server_url and repository and run_id:
        return f"{server_url}/{repository}/actions/runs/{run_id}"
    return None


def _write_job_summary(text: str) -> str | None:
    """Append `text` to the job summary. Return an error message if its variable is not set."""
    summary_path = os.getenv("GITHUB_STEP_SUMMARY")
    if not summary_path:
        return "GITHUB_STEP_SUMMARY is not set."
    with Path(summary_path).open("a", encoding="utf-8") as file:
        file.write(f"\n{text}")
    return None


def _post_comment(text: str) -> str | None:
    """Create or update this job's comment. Return an error message if a variable is not set.

    An event without a pull request, such as a push or a schedule, posts nothing.
    """
    event_path = os.getenv("GITHUB_EVENT_PATH")
    event = json.loads(Path(event_path).read_bytes()) if event_path else {}
    pull_request = event.get("pull_request")
    if not pull_request:
        return None
    for variable_name in ("GITHUB_TOKEN", "GITHUB_REPOSITORY", "GITHUB_API_URL"):
        if not os.getenv(variable_name):
            return f"{variable_name} is not set."

    job_digest = compute_digest([os.getenv("GITHUB_WORKFLOW"), os.getenv("GITHUB_JOB")])
    marker = f"<!-- evalkit {job_digest} -->"
    run_url = get_workflow_run_url()
    footer = f"\n[Log and full report]({run_url})\n" if run_url else ""
    payload = {"body": f"{marker}\n{text}{footer}"}
    issues_path = f"/repos/{os.environ['GITHUB_REPOSITORY']}/issues"
    comments_path = f"{issues_path}/{pull_request['number']}/comments"
    headers = {
        "Authorization": f"Bearer {os.environ['GITHUB_TOKEN'].strip()}",
        "Accept": "application/vnd.github+json",
    }
    # Neither redirects nor Link headers are followed, so the token is sent to no other host.
    with httpx2.Client(
        base_url=os.environ["GITHUB_API_URL"], headers=headers, timeout=_REQUEST_TIMEOUT_S
    ) as client:
        comment_id = _find_comment_id(client, comments_path, marker)
        if comment_id is None:
            client.post(comments_path, json=payload).raise_for_status()
        else:
            client.patch(f"{issues_path}/comments/{comment_id}", json=payload).raise_for_status()
    return None


def _find_comment_id(client: httpx2.Client, comments_path: str, marker: str) -> int | None:
    """Return the id of the first comment by the token's owner that starts with `marker`, if any.

    Only a personal token can request its own login. A job's or an app's token posts as a bot, so
    for those, a comment by any bot matches.
    """
    user_response = client.get("/user")
    if user_response.is_success:
        author_key, author_value = "login", user_response.json()["login"]
    else:
        author_key, author_value = "type", "Bot"
    for page_number in itertools.count(1):
        params = {"per_page": _COMMENTS_PER_PAGE, "page": page_number}
        response = client.get(comments_path, params=params).raise_for_status()
        comments = response.json()
        for comment in comments:
            author = comment["user"] or {}  # null for a deleted account
            if author.get(author_key) == author_value and comment["body"].startswith(marker):
                return int(comment["id"])
        if len(comments) < _COMMENTS_PER_PAGE and "next" not in response.links:
            break
    return None
