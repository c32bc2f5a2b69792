# Imputes each CSV file in the arguments with mice's defaults. Usage: Rscript pooling.R DRAW_COUNT FILE...
suppressMessages(library(mice))
arguments <- commandArgs(trailingOnly = TRUE)
invisible(mice(nhanes2, m = 1, printFlag = FALSE))  # loads the code that the timed calls use
for (path in arguments[-1]) {
  rows <- read.csv(path, stringsAsFactors = TRUE, na.strings = "")
  times <- system.time(result <- suppressWarnings(mice(rows, m = as.integer(arguments[1]), printFlag = FALSE, seed = 1)))
  write.csv(complete(result, "long"), paste0(path, ".long"), row.names = FALSE)
  cat(times[["user.self"]] + times[["sys.self"]], file = paste0(path, ".seconds"))
}
