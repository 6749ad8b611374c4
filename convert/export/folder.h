/* The folder that an export fills. It was empty at the start, but others may write to it too, so the export
 * replaces no file and removes only its own. */
#ifndef CONVERT_EXPORT_FOLDER_H
#define CONVERT_EXPORT_FOLDER_H

#include "base/text_file.h"

typedef struct {
    const char *path;
    char **files; /* the paths written so far */
    size_t count, capacity;
    sluice_error clash; /* about the first name that was taken, if any */
} export_folder;

bool export_make_subfolder(export_folder *folder, const char *name, sluice_error *error);

/* One file at a time. A file whose name has been taken stays as NAME.partial, and the export carries on. */
bool export_file_open(export_folder *folder, const char *name, file_draft *draft, sluice_error *error);
bool export_file_close(export_folder *folder, file_draft *draft, bool is_whole, sluice_error *error);

/* Removes the files of an export that is not whole. A whole one fails here if a name was taken. */
bool export_folder_close(export_folder *folder, bool is_whole, sluice_error *error);

#endif
