"""The words that flags, files and users are named from."""

# ruff: noqa: SIM905
FLAG_WORDS = """
amber ant arch ash bat bay bear bee bell bird blue boat bold bone book brave brick calm cave clay cliff
cloud coal cold coral corn crab crow dark dawn deer dew dove drum dust elk elm fern fig fire fish fog fox
frog frost gate goat gold green hawk hill ice iron ivy lake lamp leaf lime lion mint mist moon moss moth
nest oak owl palm pear pine plum pond rain red reed ring river rock rose rust sage salt sand seal silk
sky snow star stone storm sun tide tree vine wave wind wolf wood
""".split()

FILE_NAMES = """
agenda archive audit backup batch budget cache chart config contact data diary draft dump entry export
extra filter form guide index inbox invoice item journal ledger letter list mail manual memo menu meta
minutes note order outline page patch payload plan policy profile queue quote receipt record report
result review roster sample scan script session sheet sketch snapshot spare stats stock summary survey
table ticket todo topic trace update vault work
""".split()

USERS = """
ada ali amy ben bob carl dan eva finn gus hana ian ivan jay kim lee leo liam max mia ned noah omar pat
paul ray rita sam sara ted tom uma val wes yan zoe
""".split()
