"""The flags and exclusions of bash tasks and of their patches, in plain words."""

EXPLANATIONS = {
    "missing_repository": "Its repository was not found, or cannot be read.",
    "missing_commit": "Its repository lacks the commit that it starts from.",
    "missing_branch": "Its repository lacks the branch that holds its bug.",
    "repository_too_large": "Its repository is larger than the limit.",
    "bad_test_patch": "The patch that adds its hidden tests does not apply.",
    "no_issue": "It has no issue to show the agent.",
    "no_test_command": "It does not say how to run its tests.",
    "no_tests": "Its test command runs no tests.",
    "test_command_not_found": "Its test command names a program or a file that cannot be started.",
    "tests_already_pass": "Its tests pass before any fix, so doing nothing would count as right.",
    "tests_hit_limit": "Before any fix, its tests reach a limit of time or of the sandbox.",
    "pass_to_pass_fails": "A test that should pass before any fix does not, often for lack of a package.",
    "missing_import": "Its tests import a package that the sandbox lacks, so even a good fix may fail.",
    "missing_program": "Its tests run a program that the sandbox lacks, so even a good fix may fail.",
    "missing_file": "Its tests need an ignored or secret file. To let the agent see it, use `git add -f`.",
    "fail_to_pass_missing": "A test that the fix should make pass does not exist.",
    "equals_anything": "The patch adds an object that equals anything, so it scores zero.",
    "tampers_with_tests": "The patch changes how tests are run or judged, so it scores zero.",
}
