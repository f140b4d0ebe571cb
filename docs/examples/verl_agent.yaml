- name: agent_with_messages
  _target_: verl_agent.AgentWithMessages # verl_agent.py must be on the workers' PYTHONPATH.
