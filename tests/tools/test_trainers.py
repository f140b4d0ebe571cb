from trainers.agent_models import save_model
from trainers.report import Report


def test_trls_tools_and_environments_give_the_scores_of_their_plain_rollouts(tmp_path):
    from trainers.in_trl import check_trl

    report = Report()
    check_trl(save_model(tmp_path / "model", head=True), save_model(tmp_path / "policy", head=False), tmp_path, report)
    assert (report.passed, report.failed) == (4, 0)
