from compiler_opt.tools import report

report.COMMAND.run(report.main)
